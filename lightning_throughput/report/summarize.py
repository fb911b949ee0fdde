"""Puts a run's summary together. It changes nothing, and asks nothing of other ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning_throughput.engine import metrics
from lightning_throughput.engine.history import History
from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import PASSES, Activity, RankState
from lightning_throughput.flops.predict.costs import Observations
from lightning_throughput.profiling.shares import OtherRanks, Shares, scale
from lightning_throughput.report import breakdown, costs, findings
from lightning_throughput.report.account import Account
from lightning_throughput.report.data import Finding, Setup
from lightning_throughput.report.evidence import Evidence
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.ranks import slowest_rank
from lightning_throughput.report.summary import RunSummary


def summarize(
    history: History,
    setup: Setup,
    headline: str,
    observations: Observations,
    has_tensor_cores: bool,
    evidence: Evidence,
    notes: list[str],
) -> RunSummary:
    run = history.run
    assert run
    shares = _shares(run, history.ranks, evidence)
    seconds = breakdown.seconds_by_cause(run, shares)
    wall = sum(seconds.values())
    joules = sum(rank.joules for rank in history.ranks)
    mean_watts = joules / wall if wall and joules else math.nan
    account = Account(
        run=run,
        seconds=seconds,
        parts=breakdown.seconds_by_part(run, evidence.timeline),
        shares=shares,
        rates=history.figures(run, mean_watts) | metrics.batch_sizes(run, history.units),
        ranks=history.ranks,
        evidence=evidence,
        float32_share=observations.float32_share if has_tensor_cores else 0.0,
        float32_speedup=observations.float32_speedup,
    )
    found = findings.find(account)
    slowest = slowest_rank(run)
    as_timed = _as_timed(account, found)
    rows = as_timed.rows()
    if as_timed is not account:
        rows = {"slowdown": wall - sum(rows.values()), **rows}
    return RunSummary(
        setup=setup,
        steps=run.measured_steps if math.isnan(run.all_steps.steps) else round(run.all_steps.steps),
        measured_steps=run.measured_steps,
        wall_seconds=wall,
        totals=history.totals,
        rates=account.rates,
        breakdown=_of_the_whole(seconds),
        findings=found,
        slowest_rank=slowest,
        slowest_host=None if slowest is None else evidence.host_of(slowest),
        observed_steps=observations.steps,
        flops_spread=observations.spread,
        notes=notes,
        curve=list(history.curve),
        benchmark=list(history.benchmark),
        headline=headline,
        account=_of_the_whole(rows),
        parts=breakdown.shares_by_name(account.parts, seconds, words("loop", evidence.framework)) if wall else {},
        compute=costs.compute_shares(as_timed),
        kinds=costs.by_kind(as_timed),
        modules=costs.by_layer(as_timed),
        verdict=findings.verdict(account, found, setup),
    )


def without_breakdown(summary: RunSummary) -> RunSummary:
    """For a device that runs behind the host and has no events to tell when."""
    rates = {key: rate for key, rate in summary.rates.items() if key != "time/data_wait_fraction"}
    verdict = "This device does not tell when its work ran, so its time cannot be shared out."
    return replace(summary, rates=rates, breakdown={}, account={}, parts={}, compute={}, findings=[], verdict=verdict)


def _shares(run: Interval, ranks: Sequence[RankState], evidence: Evidence) -> Shares | None:
    passes = sum(map(run.measured.seconds_in, PASSES))
    if evidence.profile is None or not passes > 0:
        return None
    others = OtherRanks()
    if run.ranks:
        own_wait = float(run.ranks.waits[evidence.rank])
        own_passes = passes + own_wait - run.ranks.mean_wait  # longer than the mean by as much as it waits longer
        known = [rank.collective_seconds for rank in ranks if not math.isnan(rank.collective_seconds)]
        others = OtherRanks(own_wait / own_passes, min(known, default=math.inf))
    return scale(evidence.profile, evidence.timeline.ordinary_steps, others, evidence.runs_behind)


def _as_timed(account: Account, found: list[Finding]) -> Account:
    """The timed step comes early, and says nothing of what forward and backward have grown by since."""
    slowdown = account.evidence.timeline.slowdown()
    if slowdown is None or all(finding.cause != "slowdown" for finding in found):
        return account
    in_passes: dict[Activity, float] = {phase: seconds for phase, seconds in slowdown.lost.items() if phase in PASSES}
    return account.without(slowdown._replace(lost=in_passes))


def _of_the_whole(seconds: dict[str, float]) -> dict[str, float]:
    wall = sum(seconds.values())
    return {cause: spent / wall if wall else float(cause == "other") for cause, spent in seconds.items()}
