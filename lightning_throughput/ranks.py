"""Talking to the other ranks: one collective a log step, and the process group's key-value store for the rest.

The store serves where a collective could meet one of training's own, and so hang or abort the job: a checkpoint may
be saved from a signal handler, and a rank may stop early.
"""

import json
import socket
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_throughput._torch import distributed as internals
from lightning_throughput.record import JobRecord, RankState, Row, pack, unpack

PATIENCE = timedelta(seconds=30)
_HOST_BYTES = 64


class Ranks:
    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank, self.world_size = rank, world_size
        self._meetings: Counter[str] = Counter()
        self._hosts: np.ndarray | None = None
        if world_size > 1:
            self._device = torch.device("cpu") if dist.get_backend() == "gloo" else device
            self._store: Any = dist.PrefixStore("lightning_throughput", internals.default_store())

    def combine(self, rows: list[Row], state: RankState) -> JobRecord:
        if self.world_size == 1:
            return JobRecord(rows, [state])
        return unpack(self._sum(pack(rows, state, self.rank, self.world_size)), len(rows), self.world_size)

    def _sum(self, payload: np.ndarray) -> np.ndarray:
        if self._hosts is not None:
            return self._all_reduce(payload)
        # Host names ride along the first time. When they are needed, rank 0 may have left and taken the store with it.
        hosts = np.zeros((self.world_size, _HOST_BYTES // 4))
        hosts[self.rank] = np.array([socket.gethostname().encode()], f"S{_HOST_BYTES}").view(np.uint32)
        summed = self._all_reduce(np.append(payload, hosts))
        self._hosts = summed[payload.size :].astype(np.uint32).view(f"S{_HOST_BYTES}")
        return summed[: payload.size]

    def _all_reduce(self, payload: np.ndarray) -> np.ndarray:
        tensor = torch.from_numpy(payload).to(self._device)
        dist.all_reduce(tensor)
        return tensor.cpu().numpy()

    def meet(self, occasion: str, values: list[float]) -> list[float] | None:
        """The sum of a few values, or None on every rank if one of them does not come in time."""
        if self.world_size == 1:
            return values
        self._meetings[occasion] += 1
        store, key = self._store, f"{occasion}/{self._meetings[occasion]}/"
        store.append(key + "values", json.dumps(values) + "\n")
        if store.add(key + "came", 1) == self.world_size:
            total = np.sum([json.loads(line) for line in store.get(key + "values").splitlines()], axis=0)
            store.compare_set(key + "verdict", "", json.dumps(total.tolist()))
        with suppress(RuntimeError):
            store.wait([key + "verdict"], PATIENCE)
        verdict = json.loads(store.compare_set(key + "verdict", "", "null"))  # the first verdict binds everyone
        if store.add(key + "left", 1) == self.world_size:
            for name in ("values", "came", "verdict", "left"):
                store.delete_key(key + name)
        return verdict

    def claim(self, topic: str) -> bool:
        with suppress(RuntimeError):
            return self.world_size == 1 or self._store.add(f"said/{topic}", 1) == 1
        return True

    def host_of(self, rank: int) -> str:
        return socket.gethostname() if self._hosts is None else self._hosts[rank].decode(errors="replace")
