"""What monitoring costs: no callback, Lightning's ThroughputMonitor and ours, interleaved in one process.

python -m tests.benchmarks.overhead [--workloads gpt2 ...] [--rounds 9] [--no-compile] [--ranks 1] [--log-every 50]

On a GPU the workloads are full size, and the slowdown is the figure to read. On a CPU they are scaled down, and whole
steps vary by more than either monitor costs. So the host time is given too: what a monitor adds to the part of a step
that lies outside forward, backward and the optimizer's arithmetic, and for us the time in our probes as well.
"""

import argparse
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple
from unittest import mock

import lightning.pytorch as L
import torch
import transformers as T
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_throughput import ThroughputMFUCallback
from lightning_throughput.probes.probes import Probes
from tests.distributed.launch import free_port
from tests.helpers import QUIET, Batches, padded

GPU = torch.cuda.is_available()
FIRST_STEP, BLOCK = 55, 100  # the block is a whole number of log intervals, and lies between two observed steps


def gpt2(width, layers, vocab):
    dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    config = T.GPT2Config(
        n_embd=width, n_layer=layers, n_head=max(width // 64, 1), vocab_size=vocab, use_cache=False, **dropout
    )
    return T.GPT2LMHeadModel(config)


def resnet():
    small = {"embedding_size": 8, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 1, 1]}
    rows, size = (128, 224) if GPU else (8, 64)
    batch = {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.zeros(rows, dtype=torch.long)}
    return T.ResNetForImageClassification(T.ResNetConfig(**({} if GPU else small))), [batch]


def uneven(rows, longest):
    rng = random.Random(0)
    return [padded([rng.randint(8, longest) for _ in range(rows)], prompt=4) for _ in range(BLOCK)]


class Nothing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, **batch):
        return (self.weight * 1,)


WORKLOADS = {
    "hooks": lambda: (Nothing(), [padded([512] * 4 + [300] * 4, prompt=4)]),
    "shapes": lambda: (Nothing(), uneven(8, 512)),
    "tiny": lambda: (gpt2(32, 2, 128), [padded([16] * 4)]),
    "gpt2": lambda: (gpt2(768, 12, 50257), [padded([1024] * 16)]) if GPU else (gpt2(128, 2, 512), [padded([128] * 4)]),
    "padded": lambda: (gpt2(768, 12, 50257), uneven(16, 512)) if GPU else (gpt2(128, 2, 512), uneven(8, 64)),
    "resnet": resnet,
}


class Stopwatch:
    """Adds up the time inside functions."""

    def __init__(self):
        self.seconds = 0.0

    def counting(self, function, sign=1):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.perf_counter() - start)
            return result

        return timed


ARITHMETIC, PROBES = Stopwatch(), Stopwatch()


class Seconds(NamedTuple):
    step: float
    arithmetic: float
    probes: float


class TimedSGD(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        ARITHMETIC.counting(super().step)()
        return loss


class Trained(L.LightningModule):
    flops_per_batch = 1e9

    def __init__(self, net):
        super().__init__()
        self.net, self.marks = net, []

    def training_step(self, batch):
        loss = ARITHMETIC.counting(self.net)(**batch)[0]
        self.log("loss", loss)
        return loss

    def backward(self, loss):
        ARITHMETIC.counting(loss.backward)()

    def on_train_batch_start(self, batch, index):
        if index in (FIRST_STEP, FIRST_STEP + BLOCK):
            if GPU:
                torch.cuda.synchronize()
            self.marks.append(Seconds(time.perf_counter(), ARITHMETIC.seconds, PROBES.seconds))

    def configure_optimizers(self):
        return TimedSGD(self.parameters(), lr=1e-6)


def peer():
    def real_and_scored(batch):
        if "attention_mask" in batch:
            return int(batch["attention_mask"].sum()) + int((batch["labels"] != -100).sum())
        return len(batch["labels"])

    return ThroughputMonitor(batch_size_fn=lambda batch: len(batch["labels"]), length_fn=real_and_scored, window_size=2)


MONITORS = {
    "none": lambda: None,
    "peer": peer,
    "ours": lambda: ThroughputMFUCallback(peak_flops=None if GPU else 1e12, verbose=False),
}


def timing_probes():
    """The stopwatches count against us."""
    on_call = PROBES.counting(Probes._on_call)

    def timed(probes, layer, call, /, *args, **kwargs):
        return on_call(probes, layer, PROBES.counting(call, -1), *args, **kwargs)

    return nullcontext() if GPU else mock.patch.object(Probes, "_on_call", timed)


def one_block(net, batches, monitor, log_every, ranks):
    """Seconds a step."""
    callback, module = MONITORS[monitor](), Trained(net)
    with tempfile.TemporaryDirectory() as folder, timing_probes():
        L.Trainer(
            **{**QUIET, "accelerator": "auto" if GPU else "cpu"},
            devices=ranks,
            precision="bf16-mixed" if GPU else "32-true",
            max_epochs=1,
            log_every_n_steps=log_every,
            logger=TensorBoardLogger(folder),
            callbacks=[callback] if callback else [],
        ).fit(module, Batches([batches[step % len(batches)] for step in range(FIRST_STEP + BLOCK + 1)]))
    return Seconds._make((end - start) / BLOCK for start, end in zip(*module.marks))


def spread(values, unit, digits=0):
    low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
    return f"{middle * unit:.{digits}f} ({low * unit:.{digits}f} to {high * unit:.{digits}f})"


def figures(rounds):
    def host_seconds(block):
        return block.step - block.arithmetic + block.probes

    yield f"{statistics.median(blocks['none'].step for blocks in rounds) * 1e3:.1f}"
    for monitor in ("peer", "ours"):
        yield spread([blocks[monitor].step / blocks["none"].step - 1 for blocks in rounds], 100, 1)
    added = [[host_seconds(blocks[m]) - host_seconds(blocks["none"]) for blocks in rounds] for m in ("peer", "ours")]
    yield from (spread(seconds, 1e6) for seconds in added)
    yield f"{statistics.median(added[1]) / statistics.median(added[0]):.2f}"


def measure(options):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    for name, compiled in product(options.workloads, (False,) if options.no_compile else (False, True)):
        if compiled and name in ("hooks", "shapes"):
            continue
        net, batches = WORKLOADS[name]()
        if GPU:  # on the device already, so that copies do not drown the difference
            batches = [{key: value.cuda(rank) for key, value in batch.items()} for batch in batches]
        torch.compiler.reset()
        net = torch.compile(net) if compiled else net  # dynamic=True fails under DDP, in torch itself
        for log_every in options.log_every:
            rounds = []
            for number in range(options.rounds):
                order = random.Random(number).sample(list(MONITORS), len(MONITORS))
                rounds.append({name: one_block(net, batches, name, log_every, options.worker) for name in order})
            cells = [name, "compiled" if compiled else "eager", options.worker, log_every, *figures(rounds)]
            if rank == 0:
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2] if torch.cuda.device_count() != 1 else [1])
    parser.add_argument("--log-every", type=int, nargs="+", default=[50, 1])
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.worker:
        measure(options)
        return
    print("Medians, with quartiles.\n")
    columns = "Workload | Mode | Ranks | Log every | Step, ms | Peer slows, % | We slow, %"
    print(f"| {columns} | Its host time, us | Ours, us | Ours over its |")
    print("|---" * 10 + "|", flush=True)
    for ranks in options.ranks:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--worker={ranks}"]
        shared = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        workers = [subprocess.Popen(command, env={**shared, "LOCAL_RANK": str(rank)}) for rank in range(ranks)]
        if {worker.wait() for worker in workers} != {0}:
            sys.exit(f"The benchmark failed with --ranks {ranks}")


if __name__ == "__main__":
    main()
