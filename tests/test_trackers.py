"""The summary in TensorBoard, W&B and MLflow, through their real clients."""

from pathlib import Path

import pytest
from lightning import Fabric
from lightning.fabric.loggers import TensorBoardLogger as FabricBoard
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_throughput import RunSummary
from tests.helpers import fit, tokens
from tests.integrations.test_plain import Loop, data
from tests.test_rates import taking

BATCHES = [tokens(2, 8)] * 6


def test_tensorboard_gets_the_picture(time):
    fit(taking(time, 1), BATCHES, {"logger": TensorBoardLogger(".", version=0)})
    (picture,) = EventAccumulator("lightning_logs/version_0").Reload().Images("throughput/picture")
    assert (picture.step, picture.width) == (5, 1600)


def test_under_fabric_too():
    fabric, loop = Fabric(loggers=FabricBoard(".", version=0)), Loop()
    with loop.monitor(log=fabric.log_dict) as monitor:
        for batch in monitor.track(data(4)):
            loop.step(batch)
    fabric.logger.finalize("success")
    tags = EventAccumulator("lightning_logs/version_0").Reload().Tags()
    assert (tags["images"], tags["tensors"]) == (["throughput/picture"], ["throughput/summary/text_summary"])


def test_each_wandb_run_gets_its_own_file_text_and_picture(time, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for seconds in (1, 2):
        run = fit(taking(time, seconds), BATCHES, {"logger": WandbLogger(offline=True)})
        tracked = run.log.experiment
        assert tracked.summary["throughput/summary"] == str(run.summary) and not run.warnings
        assert tracked.summary["seen/tokens"] == 96
        wandb.finish()
        assert RunSummary.load(tracked.dir) == run.summary and list(Path(tracked.dir).rglob("*.png"))
    wandb.teardown()
    assert [path.name for path in Path().iterdir()] == ["wandb"]
    assert len(list(Path("wandb").glob("offline-run-*/files/throughput_summary.json"))) == 2


def test_mlflow_gets_the_file_text_and_picture_and_keeps_earlier_parts(time, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    first = fit(taking(time, 1), BATCHES, {"logger": MLFlowLogger()})
    first.trainer.save_checkpoint("mlruns.ckpt")
    run_id, client = first.log.run_id, first.log.experiment
    run = fit(
        taking(time, 2), BATCHES, {"logger": MLFlowLogger(run_id=run_id), "max_epochs": 2}, ckpt_path="mlruns.ckpt"
    )
    assert not first.warnings and not run.warnings and {path.stem for path in Path().iterdir()} == {"mlruns"}
    folder = Path(client.download_artifacts(run_id, ""))
    assert {path.suffix for path in folder.iterdir()} == {".json", ".txt", ".png"}
    assert "8 tokens/s" in (folder / "throughput_summary.txt").read_text()
    assert [part["rates"]["time/step_sec"] for part in RunSummary.load(folder).earlier_parts] == [1]
    assert client.get_run(run_id).data.metrics["seen/tokens"] == 192
