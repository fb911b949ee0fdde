"""Whatever works without the callback works with it, and costs no more."""

import copy
import csv
import io
import pickle
import threading
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import DataLoader

from lightning_throughput import ThroughputMFUCallback
from tests.flops.test_prices import mlp, through
from tests.helpers import PEAK, Batches, Module, Rows, fit, make_trainer, our_warnings, step_flops, tokens
from tests.versions import COMPILED_FLOPS, needs_compiled_flops

BATCHES = [tokens(2, 4)] * 10
STEP = 12_288  # the FLOPs of `through(4, 16)`


def mean_output(net, batch):
    return net(batch).mean()


class OwnCollator(L.LightningDataModule):
    def collate(self, rows):
        return torch.stack(rows)

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": self.collate}
        return DataLoader(torch.zeros(6, 16), 2, **options)


def test_a_data_module_that_is_sent_to_spawned_workers():
    trainer = make_trainer(callback := ThroughputMFUCallback(peak_flops=PEAK), max_epochs=2, limit_val_batches=0)
    trainer.fit(Module(mlp(), mean_output), datamodule=OwnCollator())
    assert callback.summary.totals["samples"] == 12


class Copier(L.Callback):
    copies = ()

    def on_before_backward(self, trainer, module, loss):
        saved = io.BytesIO()
        torch.save(module.net, saved)
        assert b"lightning_throughput" not in saved.getvalue()
        copy.deepcopy(module.net)(torch.ones(1, 16))

    def on_train_batch_start(self, trainer, module, batch, index):
        twin = copy.deepcopy(trainer)
        assert pickle.loads(pickle.dumps(trainer.strategy)).root_device == twin.strategy.root_device
        assert twin.save_checkpoint.__self__ is twin


def test_the_trainer_and_the_model_can_be_copied_during_any_step():
    run = fit(Module(mlp(), mean_output), DataLoader(torch.zeros(10, 16), 2), others=[Copier()])
    assert (run.summary.totals["samples"], run.warnings) == (10, [])


class PlainData(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.zeros(6, 16), 2)


class KeepingItsData(Module):
    def __init__(self, data):
        super().__init__(mlp(), mean_output)
        self.save_hyperparameters()


def test_a_data_module_among_the_hyperparameters():
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK), enable_checkpointing=True, limit_val_batches=0)
    trainer.fit(KeepingItsData(data := PlainData()), datamodule=data)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert isinstance(saved["hyper_parameters"]["data"], PlainData)


def test_nothing_of_ours_is_left_on_anything():
    module = Module(mlp(), through(4, 16))
    run = fit(module, BATCHES)
    owners = [*module.modules(), run.trainer, run.trainer.strategy, run.trainer.profiler, run.log]
    assert not [value for owner in owners for value in vars(owner).values() if type(value).__name__ == "Wrapper"]


class Attributes(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "prepare",
    [lambda net: net, pytest.param(lambda net: torch.compile(net, backend="aot_eager"), marks=needs_compiled_flops)],
)
def test_an_attribute_dict_as_config(prepare):
    module = Module(prepare(mlp()), through(4, 16))
    module.config = Attributes(width=16)
    run = fit(module, BATCHES)
    assert (step_flops(run), run.warnings) == ([STEP] * 10, [])


def is_unwatched(rows):
    return _get_current_dispatch_mode() is None and "__new__" not in vars(torch.Tensor)


def test_a_worker_that_is_forked_during_an_observed_step():
    seen = []

    def step(net, batch):
        if not seen:
            seen.extend(DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=is_unwatched))
            seen.append(is_unwatched(None))

    fit(Module(step=step), BATCHES)
    assert seen == [True, False]


def test_two_trainers_in_two_threads():
    """Each starts and ends an observed step while the other is inside one."""
    call, together, callbacks = CompiledFxGraph.__call__, threading.Barrier(2, timeout=120), []
    nets = [torch.compile(mlp()) if COMPILED_FLOPS else mlp() for _ in range(2)]
    for net in nets:
        through(4, 16)(net, None).backward()

    def train(net):
        def step(net, batch):
            together.wait()
            return through(4, 16)(net, batch)

        callbacks.append(callback := ThroughputMFUCallback(peak_flops=PEAK, verbose=False))
        make_trainer(callback).fit(Module(net, step), Batches(BATCHES))

    threads = [threading.Thread(target=train, args=[net]) for net in nets]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [callback.summary.totals["flops"] for callback in callbacks] == [10 * STEP] * 2
    assert CompiledFxGraph.__call__ is call and is_unwatched(None)


def test_a_csv_file_that_cannot_be_written():
    logger = CSVLogger(".", version=0, flush_logs_every_n_steps=1)
    block = LambdaCallback(on_train_start=lambda *_: Path(logger.log_dir, "metrics.csv").mkdir())
    run = fit(Module(), BATCHES, {"logger": logger}, others=[block])
    assert len(run.warnings) == 1 and run.trainer.state.finished and run.summary.totals["tokens"] == 80


def test_two_instances_in_one_trainer():
    first = ThroughputMFUCallback(peak_flops=PEAK, verbose=False)
    run = fit(Module(mlp(), through(4, 16)), BATCHES, others=[first])
    run.trainer.save_checkpoint("both.ckpt")
    assert len(run.warnings) == 1 and step_flops(run) == [STEP] * 10
    assert torch.load("both.ckpt")["callbacks"]["ThroughputMFUCallback"]["seen"] == first.summary.totals


def test_resuming_a_checkpoint_that_was_saved_without_us():
    trainer = make_trainer()
    trainer.fit(Module(), Batches(BATCHES))
    trainer.save_checkpoint("theirs.ckpt")
    run = fit(Module(), BATCHES, {"max_epochs": 2}, ckpt_path="theirs.ckpt")
    (message,) = run.warnings
    assert "Totals start here" in message and run.summary.totals["tokens"] == 80


def test_one_instance_for_a_finished_fold_and_then_a_fresh_one():
    run = fit(Module(), [(torch.ones(2, 8).long(), torch.ones(2))] * 10)
    run.trainer.save_checkpoint("finished.ckpt")
    assert run.summary.notes
    make_trainer(run.callback).fit(Module(), Batches(BATCHES), ckpt_path="finished.ckpt")
    make_trainer(run.callback).fit(Module(), Batches(BATCHES))
    assert (run.callback.summary.totals["samples"], run.callback.summary.notes) == (20, [])


def test_a_switch_to_manual_optimization():
    class Switching(Module):
        def on_train_epoch_end(self):
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            self.optimizers().step()

    run = fit(Switching(mlp(), through(4, 16)), BATCHES, {"max_epochs": 2})
    assert (step_flops(run), run.warnings) == ([STEP] * 20, [])


class Logging(Module):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss


def test_our_figures_join_lightnings_row():
    run = fit(Logging(), BATCHES * 6, {"log_every_n_steps": 5, "logger": [rows := Rows(), CSVLogger(".", version=0)]})
    written = list(csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    assert len(rows.rows) == len(written) == 12 and not run.warnings
    assert [row["seen/tokens"] for row in written if row["loss"]] == [str(40 * i) for i in range(1, 13)]


def test_a_logger_that_refuses_our_keys_still_gets_the_users():
    class Picky(Rows):
        def log_metrics(self, metrics, step=None):
            assert not any("/" in key for key in metrics)
            super().log_metrics(metrics, step)

    run = fit(Logging(), BATCHES, {"logger": Picky()})
    assert len(run.log["loss"]) == 10 and len(run.warnings) == 1


def test_the_last_row_carries_the_last_epoch_that_ran():
    assert fit(Module(), BATCHES, {"max_epochs": 2, "log_every_n_steps": 7}).log["epoch"] == [0, 1, 1]


def test_a_profiler_of_lightnings_keeps_its_figures():
    recorded = []
    for callbacks in ([], [ThroughputMFUCallback(peak_flops=PEAK)]):
        make_trainer(*callbacks, profiler=(profiler := SimpleProfiler())).fit(Module(), Batches(BATCHES))
        recorded.append({k: len(v) for k, v in profiler.recorded_durations.items() if "ThroughputMFU" not in k})
    assert recorded[0] == recorded[1] and recorded[0]["run_training_batch"] == 10


def test_no_observed_step_is_in_a_profile_of_torchs():
    observed_while_recording = []

    def step(net, batch):
        loss = through(4, 16)(net, batch)
        note = lambda *_: observed_while_recording.append(  # noqa: E731
            torch.autograd._profiler_enabled() and _get_current_dispatch_mode() is not None
        )
        note()
        loss.register_hook(note)
        return loss

    run = fit(Module(mlp(), step), BATCHES, {"profiler": PyTorchProfiler(".", export_to_chrome=False)})
    assert observed_while_recording == [False] * 20 and run.summary.totals["flops"] == 10 * STEP


@pytest.mark.parametrize(
    "metadata",
    [
        lambda step: [[(i, i + 1) for i in range(5 + (step * row) % 50)] for row in range(32)],
        lambda step: [torch.zeros(1 + (step * row) % 7, 2).long() for row in range(1, 9)],
        lambda step: [{"spans": [[0, 1]] * (step % 5), "id": str(step)}] * 8,
        lambda step: {f"document {step}": [1, 2, 3]},
    ],
    ids=["offsets", "spans as tensors", "spans in dicts", "changing keys"],
)
def test_metadata_has_no_say_in_what_is_observed(time, metadata):
    batches = [{"x": torch.ones(4, 16, requires_grad=True), "metadata": metadata(step)} for step in range(50)]
    run = fit(Module(mlp(), lambda net, batch: net(batch["x"]).sum()), batches)
    assert (run.summary.observed_steps, run.summary.totals["samples"], run.warnings) == (3, 200, [])
    assert run.summary.totals["flops"] == 50 * STEP


def test_many_short_predictions(capsys, monkeypatch):
    observed, matmuls, matmul = [], [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: matmuls.append(1) or matmul(*args, **kwargs))

    def step(net, batch):
        observed.append(_get_current_dispatch_mode() is not None)
        return through(4, 16)(net, batch)

    module, trainer = Module(mlp(), step), make_trainer(ThroughputMFUCallback(peak_flops="measure"))
    trainer.predict(module, Batches(BATCHES[:1]))
    matmuls.clear()
    with our_warnings() as messages:
        for _ in range(20):
            trainer.predict(module, Batches(BATCHES[:1]))
    assert (sum(observed), matmuls, messages, capsys.readouterr().out) == (2, [], [], "")
    assert trainer.callback_metrics["predict/seen/flops"] == STEP / 3


def test_a_copy_of_the_callback_is_plain_state():
    twin = copy.deepcopy(fit(Module(), BATCHES).callback)
    assert "tmp" not in yaml.dump(twin) and yaml.dump(twin).count("!!python") == 1
    torch.save({"callback": twin}, "hyperparameters.pt")
    with torch.serialization.safe_globals([ThroughputMFUCallback]):
        assert torch.load("hyperparameters.pt", weights_only=True)["callback"].summary.totals["tokens"] == 80


def test_a_callback_that_the_first_release_pickled():
    callback = pickle.loads((Path(__file__).parent / "report" / "callback_0.1.pickle").read_bytes())
    assert callback.summary.totals["tokens"] == 80 and callback.summary.setup.peak_flops == 1e9
    make_trainer(callback).fit(Module(), Batches(BATCHES[:5]))
    assert callback.summary.totals["tokens"] == 40
