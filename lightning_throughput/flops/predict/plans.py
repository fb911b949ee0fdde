"""Spares a micro-batch the work of predicting its cost, if a settled one has had the same shapes and calls."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from lightning_throughput.counting.fields import Signature
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import BatchShapes
from lightning_throughput.flops.predict.total import Estimate

_MAX_PLANS = 1024
_MAX_ESTIMATES_OF_A_PLAN = 4  # attention takes another path for a batch with no padding, for example


@dataclass(slots=True)
class Plan:
    """How a micro-batch is followed. Once its cost is settled, the plan serves for all batches of the same shapes."""

    model: CostModel
    parts: int
    shapes: BatchShapes
    is_survey: bool
    is_reusable: bool
    estimates: dict[Hashable, Estimate] = field(default_factory=dict)  # by what the step did


class SettledPlans(dict[Signature, Plan]):
    """Clear it whenever a cost may have changed."""

    def remember(self, signature: Signature, plan: Plan, what_step_did: Hashable, estimate: Estimate) -> None:
        if len(plan.estimates) >= _MAX_ESTIMATES_OF_A_PLAN:
            plan.estimates.clear()
        plan.estimates[what_step_did] = estimate
        self[signature] = plan
        if len(self) > _MAX_PLANS:
            del self[next(iter(self))]
