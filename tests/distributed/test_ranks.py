"""Real gloo ranks. Each scenario of scenarios.py has a time-out."""

import pytest

from tests.distributed.launch import free_port, launch, local_ranks
from tests.test_callback import saved_totals


def subset(found, expected):
    assert {key: found.get(key) for key in expected} == pytest.approx(expected)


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
