"""Before a run, the ranks agree on whether they will meet, and when."""

from typing import NamedTuple

from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options


class Agreement(NamedTuple):
    """The settings that decide when the collective runs and how large it is. They are rank 0's on every rank."""

    log_every_n_steps: int  # 0 for never
    benchmark_steps: int | None
    units: list[str]
    stop_at: dict[str, float]


def agree(ranks: Ranks, options: Options, log_every_n_steps: int, messages: Messages) -> Agreement | None:
    """Returns None, on every rank, unless all of them are measuring."""
    own = Agreement(
        int(options.log_every_n_steps or log_every_n_steps),
        options.benchmark_steps and int(options.benchmark_steps),
        list(options.units or ()),
        {name: float(limit) for name, limit in (options.stop_at or {}).items()},
    )
    try:
        settings = ranks.connect(own._asdict())
    except Exception as error:  # the others give up on us in the same way
        messages.failed("Reaching the other ranks", error)
        return None
    if settings is None:
        if ranks.rank == 0 or not ranks.has_heard_from_rank_zero:
            messages.say("Nothing is measured", "not every rank came to the start. Add the callback on all ranks")
        return None
    messages.share_between_ranks(ranks.rank == 0, ranks.claim)
    for name, value in own._asdict().items():
        if value != settings[name]:
            cause = f"it is {value} on rank {ranks.rank} and {settings[name]} on rank 0, whose value all ranks follow"
            messages.say(f"The ranks differ in {name}", cause)
    return Agreement(**settings)
