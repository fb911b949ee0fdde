"""A run that has become slower than it began."""

from lightning_throughput.engine.records import Part, Phase
from lightning_throughput.engine.timeline import Slowdown
from lightning_throughput.report.findings.suspect import Suspect
from lightning_throughput.report.wording import duration

_LEAST_SECONDS = 1.0  # a busy machine takes less than this from a tiny run at any time

_NAMES = {
    Phase.FORWARD: "forward",
    Phase.BACKWARD: "backward",
    Phase.OPTIMIZER: "the optimizer",
    Phase.DATA_WAIT: "the wait for data",
    Phase.OTHER: "the time outside the step",
}


def describe_slowdown(slowdown: Slowdown) -> str:
    activity = slowdown.grew_most
    name = activity.name if isinstance(activity, Part) else _NAMES[activity]
    return (
        f"since about step {slowdown.since_step:,}, a step has gone from {duration(slowdown.step_seconds_before)} to "
        f"{duration(slowdown.step_seconds_now)}, and what grew most is {name}"
    )


def slowdown_suspect(slowdown: Slowdown) -> list[Suspect]:
    seconds = sum(slowdown.lost.values())
    if seconds < _LEAST_SECONDS:
        return []
    if slowdown.grew_most is Phase.DATA_WAIT:
        change = "Check whether the data has outgrown a cache, or the disk or network has become busy."
    else:
        change = (
            "Look there for something that grows, such as a list of tensors or a graph that is kept, "
            "and check that nothing else has started on the machine."
        )
    return [Suspect("slowdown", seconds, f"The run slowed down: {describe_slowdown(slowdown)}.", change)]
