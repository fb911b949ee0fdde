"""What monitoring costs: no callback, Lightning's ThroughputMonitor and ours, interleaved in one process.

python -m tests.benchmarks.overhead [--workloads gpt2 ...] [--rounds 9] [--no-compile] [--ranks 1] [--log-every 50]

On a GPU the workloads are full size, and the slowdown is the figure to read. On a CPU they are scaled down, and whole
steps vary by more than either monitor costs. So the host time is given too: what a monitor adds to the part of a step
that lies outside forward, backward and the optimizer's arithmetic, and for us the time in our probes as well.
"""

import argparse
import copy
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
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
WARM_UP, BLOCK, TURN = 100, 50, 10  # steps. A block is a whole number of log intervals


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


class Step(NamedTuple):
    seconds: float
    host_seconds: float  # less the arithmetic, but for our probes in it


class TimedSGD(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        ARITHMETIC.counting(super().step)()
        return loss


class Turns:
    """Each monitor has a Trainer in a thread of its own. They take turns, so that all meet the same machine."""

    def __init__(self):
        self.gates = {monitor: threading.Semaphore(0) for monitor in MONITORS}

    def pass_on(self, monitor):
        self._gate_after(monitor).release()

    def leave(self, monitor):
        """The others must not wait for a Trainer that has ended, or failed."""
        gate = self._gate_after(monitor)
        del self.gates[monitor]
        gate.release()

    def _gate_after(self, monitor):
        order = list(self.gates)
        return self.gates[order[(order.index(monitor) + 1) % len(order)]]

    def wait(self, monitor):
        self.gates[monitor].acquire()


class Trained(L.LightningModule):
    flops_per_batch = 1e9

    def __init__(self, net, change_turns):
        super().__init__()
        self.net, self.change_turns = net, change_turns
        self.steps, self.began = [], None

    def training_step(self, batch):
        loss = ARITHMETIC.counting(self.net)(**batch)[0]
        self.log("loss", loss)
        return loss

    def backward(self, loss):
        ARITHMETIC.counting(loss.backward)()

    def on_train_batch_start(self, batch, index):
        ends_turn = index % TURN == 0
        if GPU and ends_turn:
            torch.cuda.synchronize()
        if self.began:
            self.steps.append(Step._make(now - then for now, then in zip(clocks(), self.began)))
        if ends_turn:
            self.change_turns()
        self.began = clocks()

    def configure_optimizers(self):
        return TimedSGD(self.parameters(), lr=1e-6)


def clocks():
    now = time.perf_counter()
    return Step(now, now - ARITHMETIC.seconds + PROBES.seconds)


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


def train_by_turns(net, batches, compiled, log_every, options):
    """For each monitor, the steps of each block."""
    turns, steps = Turns(), WARM_UP + options.rounds * BLOCK

    def train(monitor):
        def change_turns():
            turns.pass_on(monitor)
            turns.wait(monitor)

        turns.wait(monitor)
        try:
            own_net, callback = copy.deepcopy(net), MONITORS[monitor]()
            # dynamic=True fails under DDP, in torch itself.
            module = Trained(torch.compile(own_net) if compiled else own_net, change_turns)
            with tempfile.TemporaryDirectory() as folder:
                L.Trainer(
                    **{**QUIET, "accelerator": "auto" if GPU else "cpu"},
                    devices=options.worker,
                    precision="bf16-mixed" if GPU else "32-true",
                    max_epochs=1,
                    log_every_n_steps=log_every,
                    logger=TensorBoardLogger(folder),
                    callbacks=[callback] if callback else [],
                ).fit(module, Batches([batches[step % len(batches)] for step in range(steps + 1)]))
        finally:
            turns.leave(monitor)
        return [module.steps[start : start + BLOCK] for start in range(WARM_UP, steps, BLOCK)]

    with timing_probes(), ThreadPoolExecutor(len(MONITORS)) as pool:
        blocks = pool.map(train, MONITORS)
        turns.gates["none"].release()
        return dict(zip(MONITORS, blocks))


def spread(values, unit, digits=0):
    low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
    return f"{middle * unit:.{digits}f} ({low * unit:.{digits}f} to {high * unit:.{digits}f})"


def seconds(block):
    return statistics.fmean(step.seconds for step in block)


def host_seconds(block, log_every):
    """From medians, since a step now and then loses its core. Log steps are too few to show in one, and count apart."""
    kinds = {True: [], False: []}
    for number, step in enumerate(block, 1):
        kinds[number % log_every == 0].append(step.host_seconds)
    return sum(statistics.median(steps) * len(steps) for steps in kinds.values() if steps) / len(block)


def figures(blocks, log_every):
    def against_none(monitor, compare):
        return list(map(compare, blocks[monitor], blocks["none"]))

    def added_host_seconds(block, plain):
        return host_seconds(block, log_every) - host_seconds(plain, log_every)

    yield f"{statistics.median(map(seconds, blocks['none'])) * 1e3:.1f}"
    for monitor in ("peer", "ours"):
        yield spread(against_none(monitor, lambda block, plain: seconds(block) / seconds(plain) - 1), 100, 1)
    theirs, ours = against_none("peer", added_host_seconds), against_none("ours", added_host_seconds)
    yield from (spread(theirs, 1e6), spread(ours, 1e6), f"{statistics.median(ours) / statistics.median(theirs):.2f}")


def measure(options):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    for name, compiled in product(options.workloads, (False,) if options.no_compile else (False, True)):
        if compiled and name in ("hooks", "shapes"):
            continue
        net, batches = WORKLOADS[name]()
        if GPU:  # on the device already, so that copies do not drown the difference
            batches = [{key: value.cuda(rank) for key, value in batch.items()} for batch in batches]
        torch.compiler.reset()
        for log_every in options.log_every:
            blocks = train_by_turns(net, batches, compiled, log_every, options)
            cells = [name, "compiled" if compiled else "eager", options.worker, log_every, *figures(blocks, log_every)]
            if rank == 0:
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=11)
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
