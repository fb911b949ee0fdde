"""Puts a run's summary together."""

import math
from collections.abc import Callable

from lightning_throughput.engine import metrics
from lightning_throughput.engine.history import History
from lightning_throughput.flops.predict.predictor import Observations
from lightning_throughput.report import findings
from lightning_throughput.report.breakdown import seconds_by_cause
from lightning_throughput.report.data import Setup
from lightning_throughput.report.summary import RunSummary


def summarize(
    history: History,
    setup: Setup,
    headline: str,
    observations: Observations,
    has_tensor_cores: bool,
    host_of: Callable[[int], str],
    notes: list[str],
) -> RunSummary:
    run = history.run
    assert run
    seconds = seconds_by_cause(run)
    wall = sum(seconds.values())
    joules = sum(rank.joules for rank in history.ranks)
    mean_watts = joules / wall if wall and joules else math.nan
    rates = history.figures(run, mean_watts) | metrics.batch_sizes(run, history.units)
    float32_share = observations.float32_share if has_tensor_cores else 0.0
    account = findings.Account(run, seconds, rates, history.ranks, host_of, float32_share)
    slowest = findings.slowest_rank(run)
    return RunSummary(
        setup=setup,
        steps=run.measured_steps if math.isnan(run.all_steps.steps) else round(run.all_steps.steps),
        measured_steps=run.measured_steps,
        wall_seconds=wall,
        totals=history.totals,
        rates=rates,
        breakdown={cause: spent / wall if wall else float(cause == "other") for cause, spent in seconds.items()},
        findings=findings.find(account) if run.measured_steps else [],
        slowest_rank=slowest,
        slowest_host=None if slowest is None else host_of(slowest),
        observed_steps=observations.steps,
        flops_spread=observations.spread,
        notes=notes,
        curve=history.curve,
        benchmark=history.benchmark,
        headline=headline,
    )
