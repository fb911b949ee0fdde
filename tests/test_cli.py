import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_throughput import RunSummary
from lightning_throughput.cli import main
from tests.helpers import ROOT, fit, padded
from tests.models import llama
from tests.test_rates import taking

FIRST_FORMAT = Path(__file__).parent / "report" / "format_1.json"


def command(*args):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "lightning_throughput", *args],
        capture_output=True,
        text=True,
        env=environment,
        timeout=250,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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


@pytest.fixture
def runs(time):
    for name, seconds in (("slow $a$", 4), ("fast", 1)):
        loggers = [CSVLogger(name, "csv"), TensorBoardLogger(name, "board")]
        summary = fit(taking(time, seconds), [padded([8, 4])] * 6, {"logger": loggers}, flops_per_token=1e7).summary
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
    stored = json.loads(FIRST_FORMAT.read_text())
    loaded = json.loads(RunSummary.load("copy.json").to_json())
    assert {key: value for key, value in loaded.items() if key in stored or value} == {
        **stored,
        "version": 2,
        "headline": "tokens",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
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
