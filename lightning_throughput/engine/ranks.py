"""Talking to the other ranks: one collective a log step, and the process group's key-value store for the rest.

The store serves wherever a collective could meet one of training's own, or nobody, and so hang or abort the job: a
rank may have no monitor or stop early, and a checkpoint may be saved from a signal handler.
"""

import json
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_throughput._torch.distributed import default_store

_HOST_BYTES = 64
_POLL_SECONDS = 0.005


class Ranks:
    """The ranks of one job, as one of them sees it. `connect` comes before all else."""

    def __init__(self, rank: int, world_size: int, device: torch.device, patience: timedelta) -> None:
        self.rank, self.world_size = rank, world_size
        self._device, self._patience = device, patience
        self._store: Any = None  # under a prefix that no earlier run has used
        self._meetings: Counter[str] = Counter()
        self._hosts: np.ndarray | None = None

    def connect(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """Returns rank 0's settings, or None on every rank if one of them does not come in time."""
        if self.world_size == 1:
            return settings
        if dist.get_backend() == "gloo":
            self._device = torch.device("cpu")
        store = dist.PrefixStore("lightning_throughput", default_store())
        prefix = self._hand_out_prefix(store) if self.rank == 0 else self._ask_for_prefix(store)
        if prefix is None:
            return None
        self._store = dist.PrefixStore(prefix, store)
        everyone_asked = self.rank > 0 or self._store.add("asked", 0) == self.world_size - 1
        return self.meet(
            "start",
            settings if self.rank == 0 else None,
            lambda values: next(value for value in values if value is not None),
            waits=everyone_asked,
        )

    @property
    def has_heard_from_rank_zero(self) -> bool:
        return self._store is not None

    # The store outlives a torchrun restart. So each rank asks under a random name, and is answered with a random
    # prefix: nothing that an earlier run left behind can be taken for an answer.

    def _hand_out_prefix(self, store: Any) -> str:
        prefix = uuid.uuid4().hex
        answered: set[str] = set()
        deadline = time.monotonic() + self._patience.total_seconds()
        while store.add(f"{prefix}/asked", 0) < self.world_size - 1 and time.monotonic() < deadline:
            store.append("askers", " ")  # reading a key that does not exist would block
            for name in set(store.get("askers").decode().split()) - answered:
                store.set(f"answer/{name}", prefix)
                answered.add(name)
            time.sleep(_POLL_SECONDS)
        store.delete_key("askers")
        return prefix

    def _ask_for_prefix(self, store: Any) -> str | None:
        name = uuid.uuid4().hex
        store.append("askers", f" {name} ")
        if not self._wait_for(store, f"answer/{name}"):
            return None
        prefix: str = store.get(f"answer/{name}").decode()
        store.delete_key(f"answer/{name}")
        store.add(f"{prefix}/asked", 1)
        return prefix

    def _wait_for(self, store: Any, key: str) -> bool:
        try:
            store.wait([key], self._patience)
        except RuntimeError:
            return False
        return True

    def meet(self, occasion: str, value: Any, combine: Callable[[list[Any]], Any], waits: bool = True) -> Any:
        """Every rank gets `combine(values)`, or every rank gets None if one does not come in time. All go as JSON."""
        if self.world_size == 1:
            return combine([value])
        self._meetings[occasion] += 1
        store, key = self._store, f"{occasion}/{self._meetings[occasion]}/"
        store.append(key + "values", json.dumps(value) + "\n")
        if store.add(key + "came", 1) == self.world_size:
            values = [json.loads(line) for line in store.get(key + "values").splitlines()]
            store.compare_set(key + "verdict", "", json.dumps(combine(values)))
        if waits:
            self._wait_for(store, key + "verdict")
        verdict = json.loads(store.compare_set(key + "verdict", "", "null"))  # the first verdict binds everyone
        if store.add(key + "left", 1) == self.world_size:
            for name in ("values", "came", "verdict", "left"):
                store.delete_key(key + name)
        return verdict

    def claim(self, topic: str) -> bool:
        """True for the first rank that asks."""
        with suppress(RuntimeError):
            return self._store is None or self._store.add(f"said/{topic}", 1) == 1
        return True

    def sum(self, payload: np.ndarray) -> np.ndarray:
        """The collective. Every rank must call it, with an array of the same size."""
        if self._hosts is not None:
            return self._all_reduce(payload)
        # Host names ride along the first time. When they are needed, rank 0 may have left and taken the store with it.
        hosts = np.zeros((self.world_size, _HOST_BYTES // 4))
        hosts[self.rank] = np.array([socket.gethostname().encode()], f"S{_HOST_BYTES}").view(np.uint32)
        summed = self._all_reduce(np.append(payload, hosts))
        self._hosts = summed[payload.size :].astype(np.uint32).view(f"S{_HOST_BYTES}")
        return summed[: payload.size]

    def any(self, flag: bool) -> bool:
        """Also a collective."""
        return flag if self.world_size == 1 else bool(self._all_reduce(np.array([float(flag)]))[0])

    def from_rank_zero(self, value: int) -> int:
        """Also a collective."""
        if self.world_size == 1:
            return value
        return round(self._all_reduce(np.array([0 if self.rank else value], np.float64))[0])

    def host_of(self, rank: int) -> str:
        return socket.gethostname() if self._hosts is None else self._hosts[rank].decode(errors="replace")

    def _all_reduce(self, payload: np.ndarray) -> np.ndarray:
        tensor = torch.from_numpy(payload).to(self._device)
        dist.all_reduce(tensor)
        return tensor.cpu().numpy()
