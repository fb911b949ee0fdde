"""Seeded property tests of the arithmetic, against plain recounts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_throughput.counting.grid import read_grid
from lightning_throughput.counting.padding import PaddingFinder, Targets
from lightning_throughput.counting.snapshot import Slot
from lightning_throughput.counting.text import TextCopy
from lightning_throughput.engine import metrics
from lightning_throughput.engine.history import History
from lightning_throughput.engine.interval import reduce_records
from lightning_throughput.engine.packing import Packing
from lightning_throughput.engine.records import NO_FLOPS, Phase, RankState, RecordQueue, StepRecord
from lightning_throughput.flops.predict.fit import Observations
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.work import FULL
from lightning_throughput.units import all_units

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
UNITS = all_units(["windows"])
ONCE = {unit.name: 1 for unit in UNITS}

records = st.builds(
    StepRecord,
    counts=st.dictionaries(st.sampled_from(["samples", "tokens", "windows"]), st.integers(0, 2**40)),
    flops=st.integers(0, 2**40).map(lambda model: NO_FLOPS._replace(model=model)),
    seconds=st.fixed_dictionaries({Phase.FORWARD: st.integers(1, 9), Phase.VALIDATION: st.integers(0, 9)}),
    steps=st.just(1),
    left_out=st.booleans(),
)
# For each step, a record from each rank.
jobs = st.integers(2, 4).flatmap(lambda ranks: st.lists(st.tuples(*[records] * ranks), min_size=1, max_size=5))


def exchanged(steps):
    ranks = list(zip(*steps))
    packing = Packing(UNITS, len(ranks))
    payloads = [packing.pack(own, RankState(peak_flops=rank + 1), rank) for rank, own in enumerate(ranks)]
    assert {payload.size for payload in payloads} == {packing.size(len(steps))}
    return packing.unpack(sum(payloads), len(steps))


@seeded
@given(jobs)
def test_one_sum_carries_every_ranks_records(steps):
    job = exchanged(steps)
    assert [rank.peak_flops for rank in job.ranks] == list(range(1, len(steps[0]) + 1))
    left_out = [step for step in steps if any(record.left_out for record in step)]
    measured = [record for step in steps if step not in left_out for record in step]
    for summed, group in zip(job.records, [measured, *left_out] if measured else left_out, strict=True):
        names = {name for record in group for name in record.counts}
        assert summed.counts == {name: sum(record.counts.get(name, 0) for record in group) for name in names}
        assert summed.flops.model == sum(record.flops.model for record in group)
        assert summed.left_out == (group is not measured)


@seeded
@given(st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_a_count_that_one_rank_does_not_know_costs_the_rate_only_that_step(steps):
    def record(seconds, is_known):
        return StepRecord({"tokens": seconds**2 if is_known else math.nan}, NO_FLOPS, {Phase.FORWARD: seconds})

    job = exchanged([(record(seconds, first), record(seconds, second)) for seconds, first, second in steps])
    known = [seconds for seconds, first, second in steps if first and second]
    rate = reduce_records(job, ONCE).count_rates["tokens"]
    assert rate == (sum(2 * seconds**2 for seconds in known), sum(known))


@seeded
@given(jobs)
def test_totals_hold_all_steps_and_rates_those_that_every_rank_measured(steps):
    job, history = exchanged(steps), History({}, UNITS, window=1)
    history.add(interval := reduce_records(job, ONCE), job.ranks)
    assert history.totals["batches"] == len(steps)
    assert history.totals.get("tokens", 0) == sum(record.counts.get("tokens", 0) for step in steps for record in step)
    measured = [record for step in steps if not any(record.left_out for record in step) for record in step]
    rate = metrics.rates(interval, UNITS).get("throughput/tokens_per_sec")
    if any("tokens" in record.counts for record in measured):
        seconds = sum(record.seconds[Phase.FORWARD] for record in measured) / len(steps[0])
        assert rate == pytest.approx(sum(record.counts.get("tokens", 0) for record in measured) / seconds)
    else:
        assert rate is None


@seeded
@given(st.integers(0, 300), st.integers(0, 300))
def test_the_number_of_records_depends_on_the_steps_alone(steps, recorded):
    whole, broken = RecordQueue(1024, UNITS), RecordQueue(1024, UNITS)
    for step in range(steps):
        for queue in (whole, broken) if step < recorded else (whole,):
            queue.add(StepRecord({"tokens": step}, NO_FLOPS, {}))
    taken, partly_unknown = whole.take(steps), broken.take(steps)
    assert len(taken) == len(partly_unknown) <= 64
    assert sum(record.counts["tokens"] for record in taken) == sum(range(steps))
    assert math.isnan(sum(record.counts["tokens"] for record in partly_unknown)) == (recorded < steps)


def test_4096_ranks_in_simulation():
    ranks, flops = 4096, NO_FLOPS._replace(model=6e14, model_sec_at_peak=0.6)
    packing = Packing(UNITS, ranks)
    own = [StepRecord({"tokens": 2**20 + 1}, flops, {Phase.FORWARD: 1})] * 50
    payload = sum(packing.pack(own, RankState(peak_flops=1e15), rank) for rank in range(0, ranks, 1024))
    assert payload.nbytes < 5.4e6
    slots = payload[-(payload.size - Packing(UNITS, 0).size(50)) :].reshape(ranks, -1)
    slots[:] = slots[0]
    payload[: Packing(UNITS, 0).size(50)] *= 1024
    interval = reduce_records(packing.unpack(payload, 50), ONCE)
    rates = metrics.rates(interval, UNITS)
    assert interval.all_steps.counts["tokens"] == 50 * 4096 * (2**20 + 1)
    assert (rates["throughput/device/mfu"], rates["throughput/device/mfu_min"]) == pytest.approx((0.6, 0.6))


def filled(array):
    slot = Slot()
    slot.array = array
    return slot


MASKS = {
    "plain": lambda real: real.astype(int),
    "inverted": lambda real: ~real,
    "lengths": lambda real: real.sum(1),
    "additive": lambda real: np.where(real, 0, -np.inf),
}


@seeded
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.sampled_from(list(MASKS)))
def test_every_kind_of_mask_gives_the_rows_lengths(lengths, kind):
    real = np.arange(12) < np.array(lengths)[:, None]
    text = TextCopy(len(lengths), 12, mask=filled(MASKS[kind](real)), mask_kind=kind.replace("additive", "plain"))
    assert read_grid(text, None, PaddingFinder(None)).lengths == lengths


@seeded
@given(st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=8), min_size=1, max_size=5), st.booleans())
def test_the_labels_show_the_padding_of_any_rows(rows, is_shifted):
    ids = np.array([row + [0] * (8 - len(row)) for row in rows])
    labels = ids[:, 1:] if is_shifted else ids
    grid = read_grid(TextCopy(len(rows), 8, filled(ids)), Targets(labels, labels != 0), PaddingFinder(None))
    assert grid.tokens == sum(map(len, rows))


@seeded
@given(st.lists(st.integers(2, 6), min_size=1, max_size=4), st.integers(1, 8))
def test_an_attention_mask_is_priced_by_the_pairs_that_it_allows(documents, window):
    owner = torch.repeat_interleave(torch.tensor(documents))
    distance = torch.arange(len(owner))[:, None] - torch.arange(len(owner))
    mask = (owner[:, None] == owner) & (distance >= 0) & (distance < window)
    q = torch.empty(1, 1, len(owner), 8)
    (work,) = AttentionPricer(packed=True).dense(q, q, q, mask, FULL, passes=1)
    assert work.flops == 2 * (8 + 8) * int(mask.sum())


def shape_features(rows, width):
    return {"step": 1, "rows": rows, "size": rows * width, "pairs": rows * width**2}


shapes = st.tuples(st.integers(1, 64), st.integers(1, 512))


@seeded
@given(st.lists(st.integers(0, 10**4), min_size=4, max_size=4), st.lists(shapes, min_size=1, max_size=8), shapes)
def test_a_fit_is_right_wherever_it_claims_to_be(weights, seen, new):
    def cost(shape):
        return 1 + sum(weight * value for weight, value in zip(weights, shape_features(*shape).values()))

    observations = Observations([shape_features(*shape) for shape in seen])
    fit = observations.fit([cost(shape) for shape in seen])
    assert fit.error < 1e-6 and all(observations.is_a_mix(shape_features(*shape)) for shape in seen)
    if observations.is_a_mix(shape_features(*new)):
        assert fit(shape_features(*new)) == pytest.approx(cost(new), rel=1e-3)
    corners = observations.extreme_fits([cost(shape) for shape in seen])
    least, most = observations.range_of(corners, shape_features(*new))
    assert least * 0.999 <= cost(new) <= most * 1.001
    assert not observations.keeps_ratios({**shape_features(*seen[0]), "never seen": 1})
