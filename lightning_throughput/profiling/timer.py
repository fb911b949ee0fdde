"""Observes one micro-batch, and sets marks on the clock around each of its operators."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_throughput._torch import autograd, compiler, operators, timing
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.hardware.clock import Clock
from lightning_throughput.patching import Patches
from lightning_throughput.profiling import operators as facts
from lightning_throughput.profiling.origins import Origins
from lightning_throughput.profiling.readings import Timing, add_timings
from lightning_throughput.profiling.records import Operator, Origin, Profile

_MOST_UNREAD = 8192  # timings. Generation may run a million operators in a step, and each holds three device events


class OperatorTimer:
    """A listener that passes everything on to an observer, and takes each operator's FLOPs from it.

    Our own work lies between an operator's end and the start of the next gap, and so is timed as neither.

    A fault never reaches the step: `stop` raises it.
    """

    def __init__(self, model: torch.nn.Module, clock: Clock, device_type: str, has_other_ranks: bool) -> None:
        self._observer = Observer(model)
        self._clock, self._device_type, self._has_other_ranks = clock, device_type, has_other_ranks
        self._origins = Origins(model)
        self._profile = Profile()
        self._unread: list[Timing] = []
        self._patches = Patches()
        self._thread = threading.get_ident()
        self._fault: Exception | None = None
        self._gap_began: Any = None  # None outside forward and backward
        self._work_began: Any = None
        self._works_seen = self._recomputed_seen = 0
        self._graph_bytes: int | None = None  # while a compiled graph runs
        self._previous = Origin()
        self._follows_collective = self._follows_backward = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observer, name)

    def start(self) -> None:
        if not compiler.is_in_use():  # a compiled model would notice the hooks, and compile again
            # Without them, Python that runs between two layers could belong to either.
            self._patches.on_undo(register_module_forward_pre_hook(self._layer_begins).remove)
            self._patches.on_undo(register_module_forward_hook(self._layer_ends).remove)
        timing.watch_with_stopwatch(self, self._patches)
        self._gap_began = self._clock.mark()

    def cancel(self) -> None:
        self._patches.undo()

    def stop(self) -> None:
        self.set_timing(False)
        self.cancel()
        if self._fault:
            raise self._fault
        self._profile.has_flops = not self._observer.hidden()

    def read(self) -> Profile:
        """After `stop`. It waits for the device to finish the micro-batch."""
        add_timings(self._profile, self._unread, self._clock)
        return self._profile

    def set_timing(self, is_timing: bool) -> None:
        """The optimizer, and hooks inside the step, have their own place in the account."""
        self._guarded(self._set_timing, is_timing)

    # What the dispatch mode tells

    def work_begins(self) -> None:
        self._guarded(self._note_start)

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        ended = self._guarded(self._clock.mark)
        self._observer.operator(op, args, kwargs, out)
        self._guarded(self._add_operator, ended, op, args, kwargs, out)

    def compiled_graph(self, source: str, inputs: list[Any]) -> None:
        gap_ended = self._guarded(self._clock.mark)
        self._observer.compiled_graph(source, inputs)
        self._graph_bytes = self._guarded(facts.bytes_of, inputs)
        self._guarded(self._end_gap, gap_ended, self._origins.here)

    def opaque_work_ended(self) -> None:
        self._guarded(self._add_opaque_work)

    def _guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._fault is None:
            try:
                return method(*args)
            except Exception as error:
                self._fault = error
        return None

    def _note_start(self) -> None:
        self._work_began = self._clock.mark()

    def _set_timing(self, is_timing: bool) -> None:
        self._end_gap(self._clock.mark(), Origin)
        self._gap_began = self._clock.mark() if is_timing else None
        self._follows_backward = False

    def _layer_begins(self, module: torch.nn.Module, args: Any) -> None:
        self._guarded(self._at_edge_of, module, lambda: self._origins.here(outside=module))

    def _layer_ends(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        self._guarded(self._at_edge_of, module, self._origins.here)

    def _at_edge_of(self, module: torch.nn.Module, find_origin: Callable[[], Origin]) -> None:
        if id(module) in self._origins.names and threading.get_ident() == self._thread:
            self._end_gap(self._clock.mark(), find_origin)

    def _end_gap(self, ended: Any, find_origin: Callable[[], Origin]) -> None:
        if self._gap_began is not None:
            marks = [self._gap_began, ended, ended]
            waits = self._waits_for_ranks(autograd.backward_node())
            self._add(Timing(marks, find_origin(), self._previous.place, waits))

    def _add_operator(self, ended: Any, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        timed = self._timing_of_work(operators.name_of(op), ended)
        if timed and facts.is_collective(op):
            self._add(timed._replace(is_collective=True, waits_for_ranks=self._has_other_ranks))
        elif timed:
            sync = facts.sync_in(op, args, kwargs, out, self._device_type)
            self._add(timed._replace(bytes=facts.bytes_touched(op, args, kwargs, out), sync=sync))

    def _add_opaque_work(self) -> None:
        graph_bytes, self._graph_bytes = self._graph_bytes, None
        name = "a kernel" if graph_bytes is None else "a compiled graph"
        timed = self._timing_of_work(name, self._clock.mark(), is_compiled=graph_bytes is not None)
        if timed:
            self._add(timed._replace(bytes=graph_bytes or 0))

    def _timing_of_work(self, name: str, ended: Any, is_compiled: bool = False) -> Timing | None:
        observer = self._observer
        works, recomputed = observer.works[self._works_seen :], observer.recomputed[self._recomputed_seen :]
        self._works_seen, self._recomputed_seen = len(observer.works), len(observer.recomputed)
        began, self._work_began = self._work_began, None
        if self._gap_began is None:
            return None
        if began is None:  # control flow, whose own operators have been timed already
            began = ended
        node = autograd.backward_node()
        origin = self._origins.of_operator(node)
        operator = Operator(
            name=name,
            kind=facts.kind_of(works + recomputed),
            module=origin.module,
            is_backward=node is not None,
            is_generation=origin.is_generation,
            is_compiled=is_compiled,
            shape=() if is_compiled else facts.matmul_shape(works + recomputed),
        )
        waits = self._waits_for_ranks(node)
        self._follows_backward |= node is not None
        return Timing(
            marks=[self._gap_began, began, ended],
            origin=origin,
            previous_place=self._previous.place,
            waits_for_ranks=waits,
            operator=operator,
            flops=sum(work.flops for work in works),
            recomputed_flops=sum(work.flops for work in recomputed),
        )

    def _waits_for_ranks(self, node: Any) -> bool:
        """DDP reduces a bucket as a gradient is accumulated, and waits for them all after backward's last node."""
        if not self._has_other_ranks:
            return False
        if self._follows_collective:
            return True
        if node is None:
            return self._follows_backward
        return node.name().endswith("AccumulateGrad")

    def _add(self, timed: Timing) -> None:
        self._unread.append(timed)
        self._previous, self._follows_collective = timed.origin, timed.is_collective
        if len(self._unread) >= _MOST_UNREAD:
            add_timings(self._profile, self._unread, self._clock)
            self._unread = []
        self._gap_began = self._clock.mark()
