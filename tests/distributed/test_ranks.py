"""Real gloo ranks. Each scenario of scenarios.py has a time-out."""

import pytest

from tests.distributed.launch import launch, launch_as_a_script, local_ranks
from tests.test_callback import saved_totals
from tests.versions import needs_fsdp2_on_cpu


def subset(found, expected):
    assert {key: found.get(key) for key in expected} == pytest.approx(expected)


def test_ddp_spawn_brings_the_summary_back():
    assert launch("spawn", {}) == [[80, 80]]


def test_ddp_spawn_leaves_no_file_if_the_summary_is_never_read(tmp_path):
    launch_as_a_script("spawn_unread", TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("lightning_throughput*"))


def test_two_hosts():
    ranks = launch("two_hosts", {"NODE_RANK": "0"}, {"NODE_RANK": "1"})
    for rank in ranks:
        subset(rank["totals"], {"samples": 20, "tokens": 70, "frames": 160})


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("meshes"))
        return launch("two_rank_meshes", *local_ranks(2))


@pytest.mark.parametrize(
    ("name", "positions", "sampled"),
    [
        ("tensor", 5, [list(range(8))] * 2),
        ("by token", 5, [list(range(8))] * 2),
        pytest.param("fsdp2", 11, [[0, 1, 6, 7], [2, 3, 4, 5]], marks=needs_fsdp2_on_cpu),
    ],
)
def test_tensor_parallel_and_fsdp2(meshes, name, positions, sampled):
    zero = meshes[0][name]
    subset(zero["totals"], {"tokens": 4 * positions, "flops": 4 * positions * 3_072})
    assert zero["rates"]["throughput/device/mfu"] == pytest.approx(positions * 3_072 / 2 / 1e9)
    assert zero["untouched"] and not zero["warnings"]
    assert [rank[name]["sampled"] for rank in meshes] == sampled


@needs_fsdp2_on_cpu
def test_a_two_by_two_mesh():
    ranks = launch("four_rank_mesh", *local_ranks(4))
    assert [rank["sampled"] for rank in ranks] == [[0, 1, 6, 7]] * 2 + [[2, 3, 4, 5]] * 2
    zero = ranks[0]
    subset(zero["totals"], {"samples": 8, "tokens": 44, "flops": 44 * 3_072})
    assert zero["untouched"]


def test_fsdp():
    zero, _ = launch("fsdp", *local_ranks(2))
    subset(zero["totals"], {"tokens": 44, "flops": 44 * 3_072})


@pytest.mark.parametrize(("scenario", "error"), [("exception", "ValueError('mine')"), ("interrupt", "SystemExit(1)")])
def test_a_failure_on_one_rank(scenario, error):
    zero, _ = launch(scenario, *local_ranks(2))
    assert zero == error
    assert saved_totals("on_exception.ckpt")["tokens"] == 64  # those of the last log step


def test_a_rank_that_stops_early():
    zero, _ = launch("early_stop", *local_ranks(2))
    assert zero["totals"]["tokens"] == 64
    assert "same step" in zero["warnings"][0]
