"""DDP on two gloo ranks. One pair of processes runs all scenarios, and each test reads its own."""

import socket

import pytest

from tests.distributed.launch import launch, local_ranks
from tests.distributed.test_ranks import subset
from tests.faults import BETWEEN_RANKS, STAGES
from tests.helpers import Module, fit, tokens
from tests.test_callback import saved_totals


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By scenario, a result for each rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ddp"))
        zero, one = launch("ddp", *local_ranks(2))
    return {name: (zero[name], one[name]) for name in zero}


def warnings_of(ranks):
    return [message for rank in ranks for message in rank["warnings"]]


def test_unequal_ranks(results):
    mfus = 12 * 3_072 / 1e6, 30 * 3_072 / 2e6
    for rank in results["unequal"]:
        subset(rank["metrics"], {
            "seen/batches": 6, "seen/samples": 30, "seen/tokens": 240, "seen/padding_tokens": 12,
            "seen/loss_tokens": 210, "seen/flops": 6 * 42 * 3_072,
            "throughput/tokens_per_sec": 40, "throughput/device/tokens_per_sec": 20, "batch/samples": 5,
            "throughput/device/mfu": sum(mfus) / 2,
            "throughput/device/mfu_min": mfus[0], "throughput/device/mfu_max": mfus[1],
        })  # fmt: skip


def test_two_devices_at_sixty_percent(results):
    assert results["sixty"][0]["metrics"]["throughput/device/mfu"] == pytest.approx(0.6)


def test_text_on_one_rank_and_video_on_the_other(results):
    subset(results["mixed"][0]["totals"], {"samples": 16, "tokens": 40, "frames": 64})


def test_a_step_that_one_rank_observes_is_left_out_on_both(results):
    assert results["left_out"][0]["rates"]["throughput/tokens_per_sec"] == 16


def test_one_collective_a_log_step_and_one_at_the_end(results):
    assert results["collectives"] == (3, 3)


def test_a_stop_that_min_steps_holds_back(results):
    assert results["held_back"][0]["totals"]["tokens"] == 400


def test_evaluation_with_unequal_numbers_of_batches(results):
    subset(results["tested"][0], {"test/seen/tokens": 220, "test/throughput/tokens_per_sec": 10 + 30})


def test_a_count_that_fails_on_one_rank(results):
    zero, one = results["failing_count"]
    assert zero["totals"]["samples"] is None and "throughput/samples_per_sec" not in zero["rates"]
    assert [len(zero["warnings"]), len(one["warnings"])] == [0, 1]


@pytest.mark.parametrize("scenario", ["no_peak", "stale_keys"])
def test_a_message_for_all_ranks_comes_once(results, scenario):
    assert [len(rank["warnings"]) for rank in results[scenario]] == [1, 0]
    assert results[scenario][0]["totals"]["tokens"] == 160


@pytest.mark.parametrize(
    ("scenario", "rank", "share", "cause"),
    [("straggler", 1, 0.25, "no more work"), ("overloaded", 0, 1 / 3, "3.0 times")],
)
def test_the_slowest_rank_is_named(results, scenario, rank, share, cause):
    summary = results[scenario][0]
    finding = summary["findings"][0]
    assert (finding["cause"], summary["slowest_rank"]) == ("rank_wait", rank)
    measured = {"straggler": 17, "overloaded": 18}[scenario]  # with flops=, no step is timed
    assert summary["breakdown"]["rank_wait"] == pytest.approx(share * measured / 20)
    assert f"Rank {rank} on {socket.gethostname()}" in finding["evidence"] and cause in finding["evidence"]


def test_healthy_ranks(results):
    assert results["healthy"][0]["findings"] == warnings_of(results["healthy"]) == []


def test_benchmark_mode_stops_both(results):
    zero, one = results["benchmark"]
    assert zero["steps"] == one["steps"] == 5
    assert [step["throughput/tokens_per_sec"] for step in zero["benchmark"]] == [40] * 3


def test_the_sampler_shares_out_the_data(results):
    zero, one = results["sampled"]
    assert len(zero) == len(one) == 6
    assert sorted(index for batch in zero + one for index in batch) == list(range(42))
    assert max(max(batch) - min(batch) for batch in zero) <= 4


def test_a_checkpoint_between_log_steps_resumes_on_one_rank(results):
    path = results["checkpoint"][0]
    assert saved_totals(path)["tokens"] == 280
    resumed = fit(Module(), [tokens(2, 8)] * 10, {"max_epochs": 2, "max_steps": 12}, ckpt_path=path)
    assert resumed.log["seen/tokens"][-1] == 280 + 80


def test_ranks_with_other_settings_follow_rank_zero(results):
    interval, units = warnings_of(results["other_settings"])
    assert "log_every_n_steps" in interval and "50 on rank 1" in interval and "units" in units
    subset(results["other_settings"][0]["totals"], {"tokens": 800, "seconds": 10})


def test_an_attribute_dict_as_config_on_one_rank(results):
    assert results["odd_config"][0]["totals"]["flops"] == 4 * 42 * 3_072
    assert warnings_of(results["odd_config"]) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_the_callback_on_one_rank_only(results, rank):
    ranks = [runs[rank] for runs in results["on_one_rank_only"]]
    (message,) = warnings_of(ranks)
    assert "all ranks" in message and [run["steps"] for run in ranks] == [6, 6]
    assert results["on_one_rank_only"][0][2]["totals"]["tokens"] == 160  # the next run is not misled


def test_ranks_that_each_run_half_of_a_batch_count_it_once(results):
    subset(results["context_parallel"][0]["totals"], {"samples": 4 * 2, "tokens": 4 * 64, "loss_tokens": 4 * 60})
    assert warnings_of(results["context_parallel"]) == []


def test_ranks_with_identical_data_count_it_each_and_get_one_message(results):
    subset(results["identical_data"][0]["totals"], {"samples": 4 * 4, "tokens": 4 * 128})
    (message,) = warnings_of(results["identical_data"])
    assert "identical" in message


def test_both_ranks_stop_at_a_budget_after_few_exchanges(results):
    for rank in results["budget"]:
        assert (rank["steps"], rank["totals"]["tokens"], rank["warnings"]) == (301, 301 * 40, [])
        assert rank["exchanges"] < 30


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("stage", STAGES | BETWEEN_RANKS)
def test_a_fault_on_one_rank_is_one_message(results, stage, rank):
    ranks = [faults[f"{rank} {stage}"] for faults in results["faults"]]
    (message,) = warnings_of(ranks)
    assert "ZeroDivisionError" in message and [run["steps"] for run in ranks] == [5, 5]
