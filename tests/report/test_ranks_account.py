"""Communication and stragglers on two gloo ranks, on a simulated CPU. Run as a script, this file is one rank."""

import gc
import json
import os
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_throughput import ThroughputMFUCallback
from tests.distributed.launch import launch, local_ranks
from tests.helpers import Batches, Module, Rows
from tests.simulated import SIDE, Cpu, forward, sandwich, train

approx = pytest.approx


def scenarios(rank):
    cpu = ThroughputMFUCallback.machine = Cpu()

    def on_two_ranks(step=forward, wait=lambda: 0, **trainer):
        """Each clock is its own, so the all-reduce takes as long as `wait` says."""

        def reduce(state, bucket):
            cpu.spend(wait())
            return allreduce_hook(dist.group.WORLD, bucket)

        class Waiting(DDPStrategy):
            def _register_ddp_hooks(self):
                self.model.register_comm_hook(None, reduce)

        nonlocal module
        module = Module(sandwich(), step)
        loader = Batches([torch.full((SIDE, SIDE), 1.0 + rank)] * 23)
        return asdict(
            train(cpu, module, trainer={"devices": 2, "strategy": Waiting(), **trainer}, loader=loader).summary
        )

    def is_my_turn():
        return module.global_step % 2 == rank

    def pausing(pause):
        return lambda net, batch: (pause() if is_my_turn() else None) or forward(net, batch)

    def collect():
        def take_time(moment, details):
            cpu.spend(4 * (moment == "start"))

        gc.callbacks.append(take_time)
        gc.collect()
        gc.callbacks.remove(take_time)

    class Remote(Rows):
        def save(self):
            cpu.spend(5)

    module = None
    gc.freeze()  # so that a collection is quick
    return {
        "healthy": on_two_ranks(),
        "slow_link": on_two_ranks(wait=lambda: 5),
        "pauses": on_two_ranks(pausing(lambda: cpu.spend(4)), lambda: 0 if is_my_turn() else 4),
        "garbage": on_two_ranks(pausing(collect), lambda: 0 if is_my_turn() else 4),
        "logger": on_two_ranks(wait=lambda: 5 * rank, logger=Remote(), log_every_n_steps=1),
    }


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    """Rank 0's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ranks"))
        return launch("all", *local_ranks(2), module=__name__)[0]


def test_healthy_ranks(summaries):
    assert summaries["healthy"]["findings"] == [] and summaries["healthy"]["breakdown"]["communication"] == 0


def test_a_slow_all_reduce_is_communication(summaries):
    summary = summaries["slow_link"]
    assert summary["breakdown"]["communication"] == summary["breakdown"]["compute"] == approx(0.5 * 20 / 23)
    (finding,) = summary["findings"]
    assert (finding["cause"], finding["gain"]) == ("communication", approx(1))


@pytest.mark.parametrize(("scenario", "words"), [("pauses", "pause at different"), ("garbage", "garbage collection")])
def test_equal_ranks_that_pause_by_turns(summaries, scenario, words):
    (finding,) = summaries[scenario]["findings"]
    assert (finding["cause"], finding["gain"]) == ("rank_wait", approx(4 / 5))
    assert words in finding["evidence"] and "LengthAwareSampler" not in finding["change"]
    assert summaries[scenario]["breakdown"]["communication"] == 0


def test_the_wait_for_rank_zeros_logger_is_the_loggers(summaries):
    (finding,) = summaries["logger"]["findings"]
    assert (finding["cause"], finding["gain"]) == ("logger", approx(1, abs=0.1))


if __name__ == "__main__":
    own_rank = int(os.environ["LOCAL_RANK"])
    Path(f"rank{own_rank}.json").write_text(json.dumps(scenarios(own_rank)))
