"""What measuring costs in each loop, beside the framework's own means of counting.

python -m tests.benchmarks.loops [--workloads hooks tiny small] [--loops torch ...] [--rounds 7]

Each round runs every variant of a loop once, in shuffled order, and times one block of steps after the warm-up. A
variant is compared with the bare loop of the same round. The table has the median over rounds and the middle half of
the ratios. `hooks` has next to no model, so it shows the host time that a variant adds to each step.
"""

import argparse
import contextlib
import gc
import io
import logging
import random
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
import transformers as T
from lightning.fabric.utilities import ThroughputMonitor as FabricThroughputMonitor
from lightning.pytorch.callbacks import ThroughputMonitor

from lightning_throughput import Monitor, ThroughputMFUCallback, TransformersCallback
from tests.helpers import QUIET, Batches, Rows, padded
from tests.models import llama

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOG_EVERY = 50
FIRST, BLOCK = 60, 100  # the block holds two log steps, and lies between two of the steps that are observed
STEPS = FIRST + BLOCK + 1
OPTIONS = {"peak_flops": 1e12, "verbose": False}


class NextToNothing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.layer(input_ids[:1, :1].float()).sum()}


WORKLOADS = {
    "hooks": lambda: (NextToNothing(), padded([512] * 4 + [300] * 4, prompt=4)),
    "tiny": lambda: (llama(), padded([16, 16, 12, 8], prompt=4)),
    "small": lambda: (llama(hidden_size=128, intermediate_size=512, head_dim=32), padded([64, 64, 48, 32], prompt=4)),
}


class Stopwatch:
    """Every loop calls `tick` once a step, at the same point."""

    def __init__(self):
        self.steps, self.marks = 0, []

    def tick(self, *_):
        if self.steps in (FIRST, FIRST + BLOCK):
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
        self.steps += 1


def own_loop(model, optimizer, batch, backward, log, is_ours, after_step=None):
    loader = Batches([{key: value.to(DEVICE) for key, value in batch.items()}] * STEPS)
    with Monitor(model, optimizer, log=log, **OPTIONS) if is_ours else contextlib.nullcontext() as monitor:
        for step, batch in enumerate(monitor.track(loader) if is_ours else loader, start=1):
            backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step(step, batch)


def in_torch(variant, net, optimizer, batch):
    own_loop(net, optimizer, batch, torch.Tensor.backward, Rows().log_metrics, variant == "ours")


def in_fabric(variant, net, optimizer, batch):
    fabric = L.Fabric(accelerator=DEVICE, devices=1, loggers=Rows())
    model, optimizer = fabric.setup(net, optimizer)
    after_step = fabrics_monitor(fabric) if variant == "ThroughputMonitor" else None
    own_loop(model, optimizer, batch, fabric.backward, fabric.log_dict, variant == "ours", after_step)


def fabrics_monitor(fabric):
    """As in its documentation and in litgpt: it counts positions, padding included, and is updated at log steps."""
    monitor, start, positions = FabricThroughputMonitor(fabric, window_size=2), time.perf_counter(), 0

    def after_step(step, batch):
        nonlocal positions
        positions += batch["input_ids"].numel()
        if step % LOG_EVERY == 0:
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            samples = step * len(batch["input_ids"])
            monitor.update(time=time.perf_counter() - start, batches=step, samples=samples, lengths=positions)
            monitor.compute_and_log(step=step)

    return after_step


class Trained(L.LightningModule):
    flops_per_batch = 1e9

    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.optimizer = net, optimizer

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return self.optimizer


def in_lightning(variant, net, optimizer, batch):
    callbacks = []
    if variant == "ours":
        callbacks = [ThroughputMFUCallback(**OPTIONS)]
    elif variant == "ThroughputMonitor":
        callbacks = [ThroughputMonitor(lambda b: len(b["labels"]), lambda b: b["labels"].numel(), window_size=2)]
    settings = {**QUIET, "accelerator": DEVICE, "devices": 1, "max_epochs": 1, "log_every_n_steps": LOG_EVERY}
    L.Trainer(callbacks=callbacks, logger=Rows(), **settings).fit(Trained(net, optimizer), Batches([batch] * STEPS))


def in_transformers(variant, net, optimizer, batch):
    with tempfile.TemporaryDirectory() as folder:
        arguments = T.TrainingArguments(
            folder,
            use_cpu=DEVICE == "cpu",
            per_device_train_batch_size=1,
            num_train_epochs=1,
            logging_steps=LOG_EVERY,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            include_num_input_tokens_seen="non_padding" if variant == "include_num_input_tokens_seen" else "no",
        )
        T.Trainer(
            net,
            arguments,
            data_collator=lambda _: dict(batch),
            train_dataset=range(STEPS),
            callbacks=[TransformersCallback(**OPTIONS)] if variant == "ours" else [],
            optimizers=(optimizer, None),
        ).train()


LOOPS = {
    "torch": (in_torch, ["ours"]),
    "fabric": (in_fabric, ["ours", "ThroughputMonitor"]),
    "lightning": (in_lightning, ["ours", "ThroughputMonitor"]),
    "transformers": (in_transformers, ["ours", "include_num_input_tokens_seen"]),
}


def step_seconds(train, variant, workload):
    torch.manual_seed(0)
    net, batch = WORKLOADS[workload]()
    optimizer, stopwatch = torch.optim.SGD(net.to(DEVICE).parameters(), lr=1e-9), Stopwatch()
    optimizer.register_step_post_hook(stopwatch.tick)
    gc.collect()
    with contextlib.redirect_stdout(io.StringIO()):
        train(variant, net, optimizer, batch)
    start, end = stopwatch.marks
    return (end - start) / BLOCK


def compare(workload, loop, rounds):
    train, variants = LOOPS[loop]
    seconds = {variant: [] for variant in ["bare", *variants]}
    for _ in range(rounds):
        for variant in random.sample(list(seconds), len(seconds)):
            seconds[variant].append(step_seconds(train, variant, workload))
    bare = seconds["bare"]
    for variant in variants:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(seconds[variant], bare)], method="inclusive")
        added = statistics.median(a - b for a, b in zip(seconds[variant], bare))
        figures = (
            f"{statistics.median(bare) * 1e3:.2f} ms | {added * 1e6:+.0f} us | {ratio:.3f} ({low:.3f} to {high:.3f})"
        )
        print(f"| {workload} | {loop} | {variant} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["hooks", "tiny"])
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message="(?!lightning_throughput)")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    print("| Workload | Loop | Measured by | Bare step | Added | Ratio |\n|---|---|---|---|---|---|")
    for workload in arguments.workloads:
        for loop in arguments.loops:
            compare(workload, loop, arguments.rounds)


if __name__ == "__main__":
    main()
