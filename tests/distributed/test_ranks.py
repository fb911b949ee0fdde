"""Real gloo ranks. Each scenario of scenarios.py has a time-out."""

import socket

import numpy as np
import pytest

from lightning_throughput import metrics, record
from tests.distributed.launch import free_port, launch, local_ranks
from tests.helpers import Module, fit, tokens
from tests.test_callback import saved_totals


def subset(found, expected):
    assert {key: found.get(key) for key in expected} == pytest.approx(expected)


def test_ddp():
    (zero, one), _ = launch("ddp", *local_ranks(2))
    mfus = 12 * 3_072 / 1e6, 30 * 3_072 / 2e6
    for rank in (zero, one):
        subset(rank["unequal"]["metrics"], {
            "seen/batches": 6, "seen/samples": 30, "seen/tokens": 240, "seen/padding_tokens": 12,
            "seen/loss_tokens": 210, "seen/flops": 6 * 42 * 3_072,
            "throughput/tokens_per_sec": 40, "throughput/device/tokens_per_sec": 20, "batch/samples": 5,
            "throughput/device/mfu": sum(mfus) / 2,
            "throughput/device/mfu_min": mfus[0], "throughput/device/mfu_max": mfus[1],
        })  # fmt: skip
    assert zero["sixty"]["metrics"]["throughput/device/mfu"] == pytest.approx(0.6)
    subset(zero["mixed"]["totals"], {"samples": 16, "tokens": 40, "frames": 64})
    assert zero["left out"]["rates"]["throughput/tokens_per_sec"] == 16
    assert zero["collectives"] == 3
    assert zero["held back"]["totals"]["tokens"] == 400
    subset(zero["tested"], {"test/seen/tokens": 220, "test/throughput/tokens_per_sec": 10 + 30})

    assert zero["failing"]["totals"]["samples"] is None and "throughput/samples_per_sec" not in zero["failing"]["rates"]
    assert [len(rank["failing"]["warnings"]) for rank in (zero, one)] == [0, 1]
    assert [len(rank["no peak"]["warnings"]) for rank in (zero, one)] == [1, 0]

    for name, rank, share, cause in (("straggler", 1, 0.25, "no more work"), ("overloaded", 0, 1 / 3, "3.0 times")):
        finding = zero[name]["findings"][0]
        assert (finding["cause"], zero[name]["slowest_rank"]) == ("rank_wait", rank)
        assert zero[name]["breakdown"]["rank_wait"] == pytest.approx(share * 18 / 20)
        assert f"Rank {rank} on {socket.gethostname()}" in finding["evidence"] and cause in finding["evidence"]
    assert zero["healthy"]["findings"] == []

    assert zero["benchmark"]["steps"] == one["benchmark"]["steps"] == 5
    assert [step["throughput/tokens_per_sec"] for step in zero["benchmark"]["benchmark"]] == [40] * 3

    assert len(zero["sampled"]) == len(one["sampled"]) == 6
    assert sorted(index for rank in (zero, one) for batch in rank["sampled"] for index in batch) == list(range(42))
    assert max(max(batch) - min(batch) for batch in zero["sampled"]) <= 4

    assert saved_totals("step=7.ckpt")["tokens"] == 280
    on_one_rank = fit(Module(), [tokens(2, 8)] * 10, {"max_epochs": 2, "max_steps": 12}, ckpt_path="step=7.ckpt")
    assert on_one_rank.log["seen/tokens"][-1] == 280 + 80


def test_ddp_spawn_brings_the_summary_back():
    assert launch("spawn", {})[0] == [[80, 80]]


def test_ddp_spawn_leaves_no_file_if_the_summary_is_never_read(tmp_path):
    launch("spawn_unread", {"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.glob("lightning_throughput*"))


def test_torchrun():
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    ranks, _ = launch("torchrun", {}, before=torchrun)
    assert [rank["totals"]["tokens"] for rank in ranks] == [90, 90]


def test_two_hosts():
    ranks, _ = launch("two_hosts", {"NODE_RANK": "0"}, {"NODE_RANK": "1"})
    for rank in ranks:
        subset(rank["totals"], {"samples": 20, "tokens": 70, "frames": 160})


def test_tensor_parallel_and_fsdp2():
    (zero, one), _ = launch("two_rank_meshes", *local_ranks(2))
    for name, positions in (("tensor", 5), ("by token", 5), ("fsdp2", 11)):
        subset(zero[name]["totals"], {"tokens": 4 * positions, "flops": 4 * positions * 3_072})
        assert zero[name]["rates"]["throughput/device/mfu"] == pytest.approx(positions * 3_072 / 2 / 1e9)
        assert zero[name]["untouched"] and not zero[name]["warnings"]
    assert zero["tensor"]["sampled"] == one["tensor"]["sampled"] == list(range(8))
    assert (zero["fsdp2"]["sampled"], one["fsdp2"]["sampled"]) == ([0, 1, 6, 7], [2, 3, 4, 5])


def test_a_two_by_two_mesh():
    ranks, _ = launch("four_rank_mesh", *local_ranks(4))
    assert [rank["sampled"] for rank in ranks] == [[0, 1, 6, 7]] * 2 + [[2, 3, 4, 5]] * 2
    zero = ranks[0]
    subset(zero["totals"], {"samples": 8, "tokens": 44, "flops": 44 * 3_072})
    assert zero["untouched"]


def test_fsdp():
    (zero, _), _ = launch("fsdp", *local_ranks(2))
    subset(zero["totals"], {"tokens": 44, "flops": 44 * 3_072})


@pytest.mark.parametrize(("scenario", "error"), [("exception", "ValueError('mine')"), ("interrupt", "SystemExit(1)")])
def test_a_failure_on_one_rank(scenario, error):
    (zero, _), _ = launch(scenario, *local_ranks(2))
    assert zero == error
    assert saved_totals("on_exception.ckpt")["tokens"] == 64  # those of the last log step


def test_a_rank_that_stops_early():
    (zero, _), _ = launch("early_stop", *local_ranks(2))
    assert zero["totals"]["tokens"] == 64
    assert "same step" in zero["warnings"][0]


def test_4096_ranks_in_simulation():
    ranks, rows = 4096, np.zeros((50, len(record.FIELDS)))
    for name, value in {
        "steps": 1,
        "tokens": 2**20 + 1,
        "has_tokens": 1,
        "flops": 6e14,
        "mfu": 0.6,
        "forward": 1,
    }.items():
        rows[:, record.COLUMN[name]] = value
    payload = record.pack(rows.tolist(), record.RankState(peak=1e15), 0, ranks)
    assert payload.nbytes < 5.2e6
    payload[: rows.size] *= ranks
    payload[rows.size :] = np.tile(payload[rows.size :].reshape(ranks, -1)[0], ranks)
    interval = metrics.reduce_record(record.unpack(payload, 50, ranks), sharing=1)
    assert metrics.add_totals({}, interval.everything)["tokens"] == 50 * 4096 * (2**20 + 1)
    subset(metrics.rates(interval), {"throughput/device/mfu": 0.6, "throughput/device/mfu_min": 0.6})
