"""Spares a micro-batch the work of predicting its cost, if a settled one has had the same shapes and calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_throughput.counting.fields import Signature
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import BatchShapes
from lightning_throughput.flops.predict.total import Estimate
from lightning_throughput.probes.probes import PlainCall

_MAX_PLANS = 1024
_MAX_OUTCOMES_OF_A_PLAN = 4  # attention takes another path for a batch with no padding, for example


class Outcome(NamedTuple):
    """What a step did, and what that costs."""

    activity: int
    calls: list[PlainCall]
    estimate: Estimate


@dataclass(slots=True)
class Plan:
    """How a micro-batch is followed. Once its cost is settled, the plan serves for all batches of the same shapes."""

    model: CostModel
    parts: int
    shapes: BatchShapes
    is_survey: bool
    is_reusable: bool
    outcomes: list[Outcome] = field(default_factory=list)  # the newest first


class SettledPlans(dict[Signature, Plan]):
    """Clear it whenever a cost may have changed."""

    def remember(self, signature: Signature, plan: Plan, outcome: Outcome) -> None:
        plan.outcomes = [outcome, *plan.outcomes][:_MAX_OUTCOMES_OF_A_PLAN]
        self[signature] = plan
        if len(self) > _MAX_PLANS:
            del self[next(iter(self))]
