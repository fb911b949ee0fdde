import csv
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_throughput import RunSummary, ThroughputMFUCallback
from lightning_throughput.cli import main
from lightning_throughput.report.data import Cost
from tests.helpers import ROOT, FakeTime, Module, fit, padded
from tests.models import llama, lm_loss
from tests.processes import run_module
from tests.test_rates import taking

FIRST_FORMAT = Path(__file__).parent / "report" / "format_1.json"


def command(*args):
    return run_module("lightning_throughput", args, [{"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}])


@pytest.mark.parametrize("devices", [1, 2])
def test_the_demo(devices):
    output = command("demo", "--steps=14", "--batch-size=2", "--seq-len=96", f"--devices={devices}")
    assert output.count("Throughput summary") == 1 and "measured peak" in output
    (folder,) = Path("lightning_logs").iterdir()
    last = [row for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines()) if row["seen/samples"]][-1]
    assert int(last["seen/samples"]) == 28 * devices
    assert 0 < int(last["seen/loss_tokens"]) < int(last["seen/tokens"])
    assert RunSummary.load(folder).rates["throughput/device/mfu"] > 0 and list(folder.glob("events.out.*"))


def test_the_demos_benchmark_with_a_model_from_a_folder():
    llama().save_pretrained("mine")
    output = command("demo", "--model=mine", "--benchmark=3", "--batch-size=3", "--seq-len=20")
    assert [line.split()[1] for line in output.splitlines() if line.startswith("  step")] == ["2", "3", "4"]
    assert RunSummary.load("lightning_logs").totals["tokens"] == 5 * 3 * 20


@pytest.fixture(scope="module")
def logged_runs(tmp_path_factory):
    """Their folder, and the summary of the fast one."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThroughputMFUCallback, "machine", time := FakeTime())
        for name, seconds in (("slow $a$", 4), ("fast", 1)):
            trainer = {"logger": [CSVLogger(folder / name, "csv"), TensorBoardLogger(folder / name, "board")]}
            summary = fit(taking(time, seconds), [padded([8, 4])] * 6, trainer, flops_per_token=1e7).summary
    return folder, summary


@pytest.fixture
def runs(logged_runs):
    folder, summary = logged_runs
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return summary


def test_the_file_holds_the_whole_summary(runs, capsys):
    assert RunSummary.load("fast/csv/version_0") == RunSummary.load("fast/board/version_0") == runs
    main(["report", "fast"])
    assert capsys.readouterr().out == f"{runs}\n"


def test_a_summary_goes_through_fsspec(runs):
    runs.save("memory://bucket/run")
    assert fsspec.filesystem("memory").exists("bucket/run/throughput_summary.json")
    assert RunSummary.load("memory://bucket") == runs


@pytest.mark.parametrize("picture", ["runs.png", "runs.svg"])
def test_runs_side_by_side(runs, capsys, picture):
    main(["report", "slow $a$/csv/version_0", "fast/csv/version_0", "--plot", picture])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"slow $a$ fast", "tokens/s 3 12 (4.00x)", "MFU 4.00% 16.00% (4.00x)", "step time 4 s 1 s (0.25x)"} <= set(
        lines
    )
    assert Path(picture).stat().st_size > 10_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_opens_whole(encoding):
    Path("copy.json").write_text(FIRST_FORMAT.read_text(), encoding=encoding, newline="\r\n")
    stored, opened = json.loads(FIRST_FORMAT.read_text()), RunSummary.load("copy.json").to_dict()
    assert opened["setup"].pop("precision") == ""
    assert {key: opened[key] for key in stored} == {**stored, "version": 2}
    assert (opened["headline"], opened["is_finished"]) == ("tokens", True)


def test_a_summary_that_another_tool_has_rewritten():
    """It has made every number a float, and added keys of its own."""
    stored = json.loads(FIRST_FORMAT.read_text(), parse_int=float)
    stored["commit"] = stored["setup"]["driver"] = "abc"
    Path("copy.json").write_text(json.dumps(stored))
    assert str(RunSummary.load("copy.json")) == str(RunSummary.load(FIRST_FORMAT))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged: it is not JSON"),
        (lambda text: "", "damaged: it is not JSON"),
        (lambda text: "[]", "where an object is needed"),
        (lambda text: text.replace('"gain"', '"other name"'), r"findings\[0\] has no 'gain'"),
        (lambda text: text.replace('"devices": 2', '"devices": "2"'), "setup.devices is '2', where a whole number"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "version is '1', where a whole number"),
        (lambda text: text.replace('"findings"', '"other name"'), "it has no 'findings'"),
        (lambda text: text.replace('"wall_seconds": ', '"wall_seconds": "x", "steps": '), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99, newer"),
    ],
)
def test_a_bad_summary_names_its_fault(change, message):
    Path("throughput_summary.json").write_text(change(FIRST_FORMAT.read_text()))
    with pytest.raises(SystemExit, match=message):
        main(["report", "."])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["empty"], "has no throughput_summary.json"),
        (["."], "several runs"),
        (["fast", "--plot", "nowhere/a.png"], "cannot be written"),
        (["fast", "--plot", "a.docx"], "not supported"),
    ],
)
def test_bad_paths(runs, args, message):
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=message):
        main(["report", *args])


def test_the_comparison_names_peaks_and_precision(time, capsys):
    for name, precision, peak, seconds in (("float", "32-true", 1e9, 4), ("half", "bf16-mixed", 4e9, 2)):
        trainer = {"precision": precision}
        fit(taking(time, seconds), [padded([8, 4])] * 6, trainer, flops_per_token=1e7, peak_flops=peak).summary.save(
            name
        )
    main(["report", "float", "half"])
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"peak given 1 GFLOP/s given 4 GFLOP/s", "precision 32-true bf16-mixed", "MFU 4.00% 2.00% (0.50x)"} <= lines
    assert "FLOP/s a device 40M 80M (2.00x)" in lines and any("peaks differ" in line for line in lines)


def test_the_comparison_shows_which_layers_changed(runs, capsys):
    for name, attention, step in (("before", 0.75, 4.0), ("after", 0.5, 2.0)):
        layers = [Cost("attention", attention, None, 0, None), Cost("mlp", 1 - attention, None, 0, None)]
        rates = {**runs.rates, "time/step_sec": step}
        replace(runs, modules=layers, rates=rates, breakdown={"compute": 0.5, "warmup": 0.5}).save(name)
    main(["report", "before", "after"])
    output = " ".join(capsys.readouterr().out.split())
    assert "attention 3 s 1 s (0.33x)" in output and "mlp" not in output


def test_json_for_scripts(runs, capsys):
    main(["report", "slow $a$/csv", "fast/csv", "--json"])
    slow, fast = json.loads(capsys.readouterr().out)
    assert (slow["relative_speed"], fast["relative_speed"], fast["name"]) == (1, 4, "fast")
    assert fast["rates"] == runs.rates


def test_fail_below(runs):
    main(["report", "slow $a$", "fast", "--fail-below", "0.95"])
    main(["report", "fast", "slow $a$", "--fail-below", "0.25"])
    with pytest.raises(SystemExit, match=r"0\.250 of the first one's tokens/s"):
        main(["report", "fast", "slow $a$", "--fail-below", "0.95"])
    for args in (["fast", "--fail-below", "0.9"], ["fast", "fast", "--fail-below", "nan"]):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *args])


def paths_in(stored, path=()):
    children = stored.items() if isinstance(stored, dict) else enumerate(stored[:1]) if isinstance(stored, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


@pytest.mark.parametrize("odd", [None, math.inf, math.nan, "text", 0], ids=str)
def test_any_odd_field_gives_a_result_or_a_message(odd):
    module = Module(llama(), lm_loss)
    good = fit(module, [padded([16, 2])] * 24, {"log_every_n_steps": 8}).summary
    good.save("good")
    for *parents, key in paths_in(good.to_dict()):
        stored = good.to_dict()
        reduce(getitem, parents, stored)[key] = odd
        Path("odd.json").write_text(json.dumps(stored))
        for args in (["odd.json"], ["odd.json", "good", "--json", "--fail-below=1e-9"], ["odd.json", "good"]):
            try:
                main(["report", *args])
            except SystemExit as error:
                assert str(error).startswith("lightning-throughput: ")


def test_odd_names(runs):
    for name in ("a::b", "\u901f\u3044"):
        runs.save(name)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    arguments = [sys.executable, "-m", "lightning_throughput", "report", "a::b", "\u901f\u3044"]
    assert "a::b" in subprocess.run(arguments, env=environment, capture_output=True, check=True, text=True).stdout
