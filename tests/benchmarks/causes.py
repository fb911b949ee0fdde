"""Plants one cause at a time, applies the advised change, and sets the predicted gain beside the measured one.

python -m tests.benchmarks.causes [--cases NAME ...] [--rounds 3] [--show]

The measured gain comes from a stopwatch of this file's own, over all steps but those of warm-up and the timed one.
"""

import argparse
import io
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as L
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from lightning_throughput import ThroughputMFUCallback
from tests.distributed.launch import free_port
from tests.helpers import QUIET, Batches, Module, Rows, padded

STEPS = 40
UNTIMED = {0, 1, 13}
RANK = int(os.environ.get("LOCAL_RANK", 0))


@dataclass
class Setting:
    """A run. `work` is that of one batch, in any unit that the change leaves alone."""

    module: Any
    loader: Any
    work: float = 1
    trainer: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    validation: Any = None


CASES = {}


def case(cause, names, change, ranks=1):
    """The finding must have this cause, and its words must hold `names`."""

    def register(build):
        CASES[build.__name__] = (build, cause, names, change, ranks)
        return build

    return register


def keep_busy(seconds):
    """After a sleep, a core runs the next step more slowly, which would add to the planted cause."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def mlp(width=512, middle=None):
    return nn.Sequential(nn.Linear(width, width), middle or nn.ReLU(), nn.Linear(width, width))


def healthy(step=None):
    """A step of about 20 ms that is nearly all large matmuls."""
    return Module(mlp(), step or (lambda net, batch: net(batch).mean()))


def batches(rows=512, width=512, count=STEPS):
    return Batches([torch.randn(rows, width, generator=torch.Generator().manual_seed(RANK))] * count)


def llama(width, layers):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 1),
    )
    return transformers.LlamaForCausalLM(config)


def lm_loss(net, batch):
    return net(**batch).loss


class Sines(nn.Module):
    def forward(self, x):
        for _ in range(60):
            x = x.sin()
        return x


class Samples(Dataset):
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(512, 512)


@case("memory_bound", "net.1", "`torch.compile`")
def elementwise_layer(fixed):
    net = mlp(128, Sines())
    return Setting(Module(torch.compile(net) if fixed else net, lambda net, x: net(x).mean()), batches(1024, 128))


@case("host", "operators", "64 times the batch")
def four_tokens(fixed):
    rows = 64 if fixed else 1
    return Setting(Module(llama(32, 12), lm_loss), Batches([padded([4] * rows)] * STEPS), rows)


@case("host", "causes.py:", "remove it")
def python_in_the_step(fixed):
    def step(net, batch):
        hidden = net(batch)
        keep_busy(0 if fixed else 0.05)
        return hidden.mean()

    return Setting(healthy(step), batches())


@case("host", "causes.py:", "one reduction")
def item_in_a_loop(fixed):
    def step(net, batch):
        hidden = net(batch)
        values = hidden.detach().flatten()[:4000]
        total = values.sum().item() if fixed else sum(values[i].item() for i in range(2000))
        return hidden.mean() + 0 * total

    return Setting(Module(mlp(256), step), batches(256, 256))


@case("optimizer", "batch", "16 times the batch")
def adamw_on_batch_one(fixed):
    rows = 16 if fixed else 1
    module = Module(mlp(1024), lambda net, x: net(x).mean(), lambda module: torch.optim.AdamW(module.parameters()))
    return Setting(module, batches(rows, 1024), rows)


@case("optimizer", "sparse=True", "sparse gradients")
def dense_adam_on_a_table(fixed):
    def optimizer(module):
        return (torch.optim.SparseAdam if fixed else torch.optim.Adam)([module.net[0].weight])

    net = nn.Sequential(nn.Embedding(20_000, 128, sparse=fixed), mlp(128).requires_grad_(False))
    return Setting(Module(net, lambda net, x: net(x).mean(), optimizer), Batches([torch.randint(999, (2048,))] * STEPS))


@case("small_matmuls", "1024", "32 times the batch")
def thin_matmuls(fixed):
    rows = 128 if fixed else 4
    net = nn.Sequential(nn.Linear(1024, 4), nn.Linear(4, 1024), *(mlp(1024).requires_grad_(False) for _ in range(4)))
    return Setting(Module(net, lambda net, x: net(x).mean()), batches(rows, 1024, 20), rows)


@case("hook", "Plots.on_train_batch_end", "every 20th step")
def slow_callback(fixed):
    class Plots(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            keep_busy(0.04 if not fixed or trainer.global_step % 20 == 0 else 0)

    return Setting(healthy(), batches(), callbacks=[Plots()])


@case("hook", "on_train_epoch_end", "remove it")
def slow_epoch_end(fixed):
    module = healthy()
    module.on_train_epoch_end = lambda: keep_busy(0 if fixed else 0.2)
    return Setting(module, batches(count=5), trainer={"max_epochs": 8})


@case("logger", "Remote", "log every 20th step")
def slow_logger(fixed):
    class Remote(Rows):
        def log_metrics(self, metrics, step=None):
            keep_busy(0.04)

    return Setting(healthy(), batches(), trainer={"logger": Remote(), "log_every_n_steps": 20 if fixed else 1})


@case("hook", "refresh_rate", "`refresh_rate=20`")
def slow_progress_bar(fixed):
    class SlowBar(TQDMProgressBar):
        def init_train_tqdm(self):
            bar = super().init_train_tqdm()
            bar.sp = lambda line: keep_busy(0.015)  # as over a slow connection
            return bar

    bar = SlowBar(refresh_rate=20 if fixed else 1)
    return Setting(healthy(), batches(), trainer={"enable_progress_bar": True}, callbacks=[bar])


@case("hook", "on_after_batch_transfer", "remove it")
def augmentation_in_a_hook(fixed):
    class Augmenting(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            keep_busy(0 if fixed else 0.03)
            return batch

    return Setting(Augmenting(mlp(), lambda net, x: net(x).mean()), batches())


@case("data_wait", "num_workers", "two workers")
def slow_loader(fixed):
    return Setting(healthy(), DataLoader(Samples(STEPS, 0.03), batch_size=None, num_workers=2 if fixed else 0))


def start_slowly(worker):
    time.sleep(0.15)  # as opening a data set does


@case("data_wait", "persistent_workers", "`persistent_workers=True`")
def restarted_workers(fixed):
    loader = DataLoader(Samples(5), None, num_workers=1, worker_init_fn=start_slowly, persistent_workers=fixed)
    return Setting(healthy(), loader, trainer={"max_epochs": 8})


@case("host", "detect_anomaly", "switch it off")
def anomaly_detection(fixed):
    net = nn.Sequential(*(mlp(128) for _ in range(10)))
    return Setting(Module(net, lambda net, x: net(x).mean()), batches(256, 128), trainer={"detect_anomaly": not fixed})


@case("compile", "size mismatch", "`dynamic=True`")
def twenty_shapes(fixed):
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 32
    module = Module(torch.compile(mlp(), dynamic=fixed, backend="aot_eager"), lambda net, x: net(x).mean())
    return Setting(module, Batches([torch.randn(500 + step % 20, 512) for step in range(STEPS)]))


@case("slowdown", "forward", "stop the growth")
def growing_list(fixed):
    def step(net, batch):
        keep_busy(0 if fixed else max(module.global_step - 20, 0) * 0.004)
        return net(batch).mean()

    module = healthy(step)
    return Setting(module, batches(count=50))


@case("generation", "Generating", "2 new tokens for 12")
def generation(fixed):
    def step(net, batch):
        count = 2 if fixed else 12
        net.generate(batch["input_ids"][:, :8], min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
        return lm_loss(net, batch)

    return Setting(Module(llama(128, 1), step), Batches([padded([32] * 4)] * 24))


@case("padding", "LengthAwareSampler", "batches of equal lengths")
def padding(fixed):
    rows = [[128] * 4, *[[16] * 4] * 3] if fixed else [[128, 16, 16, 16]] * 4
    return Setting(Module(llama(192, 1), lm_loss), Batches([padded(lengths) for lengths in rows] * 10))


@case("recompute", "checkpointing", "no checkpointing")
def recomputation(fixed):
    def step(net, batch):
        batch = batch.detach().requires_grad_()
        return (net(batch) if fixed else checkpoint(net, batch, use_reentrant=True)).mean()

    return Setting(healthy(step), batches())


@case("validation", "val_check_interval", "a tenth as often")
def frequent_validation(fixed):
    options = {"val_check_interval": 20 if fixed else 2}
    return Setting(healthy(), batches(), trainer=options, validation=batches(count=5))


@case("checkpoint", "every_n_train_steps", "a tenth as often")
def frequent_saves(fixed):
    module = healthy()
    module.on_save_checkpoint = lambda _: keep_busy(0.04)  # stands in for a network disk
    saver = ModelCheckpoint(every_n_train_steps=20 if fixed else 2)
    return Setting(module, batches(), trainer={"enable_checkpointing": True}, callbacks=[saver])


def slow_link(state, bucket):
    time.sleep(0.05)
    return allreduce_hook(dist.group.WORLD, bucket)


@case("communication", "accumulate_grad_batches", "accumulate 4 batches", ranks=2)
def slow_all_reduce(fixed):
    class SlowLink(DDPStrategy):
        def _register_ddp_hooks(self):
            self.model.register_comm_hook(None, slow_link)

    options = {"strategy": SlowLink(), "accumulate_grad_batches": 4 if fixed else 1}
    return Setting(Module(mlp(256), lambda net, x: net(x).mean()), batches(1024, 256), trainer=options)


@case("rank_wait", "pause at different times", "pause on the same steps", ranks=2)
def pauses_by_turns(fixed):
    def step(net, batch):
        time.sleep(0.06 if module.global_step % 2 == (0 if fixed else RANK) else 0)
        return net(batch).mean()

    module = Module(mlp(256), step)
    return Setting(module, batches(1024, 256), trainer={"strategy": "ddp"})


class Stopwatch(L.Callback):
    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, trainer, *_):
        self.starts.append((trainer.global_step, time.perf_counter()))

    def batch_seconds(self):
        spans = [end - start for (step, start), (_, end) in zip(self.starts, self.starts[1:]) if step not in UNTIMED]
        return statistics.fmean(spans)


def train(build, fixed, ranks):
    """The summary, and work a second by the stopwatch."""
    torch.manual_seed(0)
    random.seed(0)
    setting, stopwatch = build(fixed), Stopwatch()
    ours = ThroughputMFUCallback(peak_flops="measure", verbose=False)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        options = {**QUIET, "max_epochs": 1, "logger": Rows(), "num_sanity_val_steps": 0, **setting.trainer}
        callbacks = [stopwatch, *setting.callbacks, ours]
        trainer = L.Trainer(devices=ranks, default_root_dir=folder, callbacks=callbacks, **options)
        trainer.fit(setting.module, setting.loader, setting.validation)
    return ours.summary, setting.work / stopwatch.batch_seconds()


def measure(name, rounds, show):
    build, cause, names, _, ranks = CASES[name]
    results = []
    for number in range(rounds):
        summary, before = train(build, False, ranks)
        _, after = train(build, True, ranks)
        if show and number == RANK == 0:
            print(f"{name}\n{summary}", file=sys.stderr, flush=True)
        first = summary.findings[0] if summary.findings else None
        is_right = bool(first) and first.cause == cause and names in f"{first.evidence} {first.change}"
        results.append([first and first.cause, is_right, 1 + first.gain if first else 1.0, after / before])
    return results


def on_two_ranks(name):
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--worker={name}"]
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen(command, env={**shared, "LOCAL_RANK": str(rank)}, stdout=subprocess.PIPE) for rank in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
        return json.loads(outputs[0].splitlines()[-1])
    finally:
        for worker in workers:
            worker.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--show", action="store_true", help="print each case's first summary")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if options.worker:
        print(json.dumps(measure(options.worker, options.rounds, options.show)))
        return

    print("Medians of the rounds, with the least and the most.\n")
    print("| Planted | First finding | Right in | Change | Predicted, at most | Measured |\n" + "|---" * 6 + "|")
    faults = []
    for name in options.cases:
        _, _, _, change, ranks = CASES[name]
        results = measure(name, options.rounds, options.show) if ranks == 1 else on_two_ranks(name)
        causes, right, predicted, measured = zip(*results)
        cells = [name.replace("_", " "), f"`{statistics.mode(causes)}`", f"{sum(right)} of {len(right)}", change]
        cells += [f"{statistics.median(x):.2f}x ({min(x):.2f} to {max(x):.2f})" for x in (predicted, measured)]
        print("| " + " | ".join(cells) + " |", flush=True)
        if not all(right):
            faults.append(f"{name}: the planted cause was not always first")
        if min(measured) > 1.05 * max(predicted):  # beyond the spread of the rounds, and 5% for a single round
            faults.append(f"{name}: the gain exceeds its bound")
    print("\n" + ("\n".join(faults) or "Each planted cause came first, and no gain exceeded its bound."))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
