import pickle

from lightning_throughput.engine.records import FORWARD, NO_FLOPS, StepRecord
from lightning_throughput.engine.timeline import Timeline


def test_a_long_run_keeps_its_sums_and_no_more_memory():
    timeline, sizes = Timeline(), {}
    for step in range(1, 130_001):
        timeline.add(step, StepRecord({}, NO_FLOPS, {FORWARD: 0.5}), {FORWARD: 0.5}, None)
        if step in (8_100, 130_000):  # nearly as many blocks at both
            sizes[step] = len(pickle.dumps(timeline))
    total = timeline.total()
    assert (total.steps, total.seconds) == (130_000, {FORWARD: 65_000})
    assert sizes[130_000] < 1.2 * sizes[8_100]
