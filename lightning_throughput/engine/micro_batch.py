"""What is kept of one batch until a log step."""

from typing import Any

from lightning_throughput.counting.routines import Pending
from lightning_throughput.engine.records import Flops
from lightning_throughput.flops.predict.total import Estimate
from lightning_throughput.units import Counts


class MicroBatch:
    """Its values may still be on their way from the device."""

    pending: Pending | None = None  # None if counting failed
    estimate: Estimate | None = None  # None if no step is observed
    from_batch: tuple[dict[str, Any], ...] = ()  # what `count=`, `units=` and `flops=` gave
    from_step: tuple[dict[str, Any], ...] = ()  # the counts that the step returned
    result: tuple[Counts, Flops] | None = None  # once it has been read

    @property
    def was_observed(self) -> bool:
        return self.estimate is not None and self.estimate.was_observed
