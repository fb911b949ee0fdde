"""Two gloo ranks under torchrun. All tests share one launch."""

import json
import os
import subprocess
import sys

import pytest

from tests.distributed.launch import free_port
from tests.helpers import ROOT
from tests.integrations.loops import LENGTHS, LOOPS, hand_count
from tests.integrations.test_plain import FLOPS
from tests.processes import TIME_OUT
from tests.versions import needs_fsdp2_on_cpu


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "tests.integrations.scenarios"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=folder, env=environment, timeout=TIME_OUT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def agreed(ranks, name):
    assert ranks[0][name] == ranks[1][name]
    assert not ranks[0][name]["messages"]
    return ranks[0][name]["result"]


@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_gives_the_totals_of_one_rank(ranks, loop):
    assert agreed(ranks, loop) == {"batches": 6, **hand_count(LENGTHS * 2)}


@needs_fsdp2_on_cpu
def test_fsdp2(ranks):
    assert agreed(ranks, "fsdp2") == {"batches": 6, **hand_count()}


@pytest.mark.parametrize("mesh", ["given mesh", "named mesh", "unnamed mesh"])
def test_tensor_parallel_ranks_count_a_batch_once(ranks, mesh):
    assert agreed(ranks, mesh) == {"batches": 6, "samples": 24, "flops": 6 * FLOPS}


def test_saved_totals_are_exact_between_log_steps(ranks):
    assert agreed(ranks, "exact state")["seen"] == {"batches": 3, "samples": 24, "flops": 6 * FLOPS}
    assert agreed(ranks, "transformers saves")["lightning_throughput"]["seen"] == {
        "batches": 4,
        **hand_count(LENGTHS[:16]),
    }


def test_rank_zero_may_pause_and_save_alone(ranks):
    first, second = (rank["alone"] for rank in ranks)
    assert first["result"]["totals"] == second["result"]["totals"] == {"batches": 6, "samples": 48, "flops": 12 * FLOPS}
    assert (first["result"]["rows"], second["result"]["rows"]) == ([16, 32, 48], [])
    assert first["result"]["saved"] == [None, None, 16, 16, 32, 32]
    assert ["totals of the last log step" in message for message in first["messages"]] == [True]


def test_all_ranks_follow_a_state_that_rank_zero_loaded(ranks):
    assert agreed(ranks, "loads alone") == {"batches": 7, "samples": 56, "flops": 8 * FLOPS}


def test_uneven_inputs_under_join_do_not_hang(ranks):
    assert [rank["uneven"]["result"] for rank in ranks] == ["finished"] * 2
    assert any("join()" in message for message in ranks[0]["uneven"]["messages"])
