import itertools
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as L
import torch
from lightning.pytorch.loggers import Logger

from lightning_throughput import ThroughputMFUCallback
from lightning_throughput.hardware.clock import HostClock
from lightning_throughput.hardware.machine import Machine

ROOT = Path(__file__).parents[1]
PEAK = 1e9
QUIET = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "accelerator": "cpu",
}


class FakeTime(Machine):
    """A machine whose clock moves only when a test says so."""

    now = 0.0

    def spend(self, seconds):
        self.now += seconds

    def host_seconds(self):
        return self.now

    def clock(self, device):
        clock = HostClock()
        clock.mark = self.host_seconds
        return clock


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, *args, **kwargs):
        pass

    def __getitem__(self, key):
        return [row[key] for row in self.rows if key in row]

    def steps(self, key):
        return [row["step"] for row in self.rows if key in row]


class Batches:
    """A loader of ready batches. Lightning would take a list for several loaders."""

    def __init__(self, batches, on_fetch=None):
        self.batches, self.on_fetch = batches, on_fetch

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            if self.on_fetch:
                self.on_fetch()
            yield dict(batch) if type(batch) is dict else batch


class Module(L.LightningModule):
    """`step(net, batch)` gives the loss. If it gives None, a lone weight is trained instead."""

    def __init__(self, net=None, step=None, optimizer=None):
        super().__init__()
        self.net, self.step, self.make_optimizer = net, step, optimizer
        self.lone = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = self.step(self.net, batch) if self.step else None
        return self.lone * 1 if loss is None else loss + self.lone

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return self.make_optimizer(self) if self.make_optimizer else torch.optim.SGD(self.parameters(), lr=1e-3)


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if str(w.message).startswith("lightning_throughput:")]


def make_trainer(*callbacks, **options):
    defaults = {"max_epochs": 1, "log_every_n_steps": 1, "logger": Rows(), "num_sanity_val_steps": 0, "devices": 1}
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, **options})


def fit(module, batches, trainer=None, val=None, ckpt_path=None, others=(), **options):
    """`options` are the callback's, `trainer` the Trainer's."""
    callback = ThroughputMFUCallback(**{"peak_flops": PEAK, "verbose": False, **options})
    trainer = make_trainer(*others, callback, **(trainer or {}))
    with our_warnings() as messages:
        trainer.fit(module, Batches(batches) if isinstance(batches, list) else batches, val, ckpt_path=ckpt_path)
    log = trainer.logger
    return SimpleNamespace(callback=callback, trainer=trainer, log=log, summary=callback.summary, warnings=messages)


def step_flops(run):
    return [after - before for before, after in itertools.pairwise([0, *run.log["seen/flops"]])]


def flops_of(net, step, batch, steps=4, **trainer):
    """The FLOPs of one step, by each convention. The last steps are predicted, not observed."""
    run = fit(Module(net, step), [batch] * steps, trainer)
    assert not run.warnings
    costs, rates = step_flops(run), run.summary.rates
    assert costs == costs[:1] * steps
    scaled = {
        name: costs[0] * rates[f"throughput/device/{name}"] / rates["throughput/device/mfu"]
        for name in ("mfu_palm", "hfu", "useful_mfu")
    }
    return SimpleNamespace(
        model=costs[0],
        palm=round(scaled["mfu_palm"]),
        hardware=round(scaled["hfu"]),
        useful=round(scaled["useful_mfu"]),
    )


def tokens(rows, width):
    return {"input_ids": torch.randint(1, 100, (rows, width))}


def padded(lengths, width=None, prompt=0, left=False):
    mask = (torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(1, 100, mask.shape) * mask
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :prompt] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    ids = torch.randint(1, 100, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
