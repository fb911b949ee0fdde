"""What monitoring costs: no callback, Lightning's ThroughputMonitor and ours, interleaved in one process.

python -m tests.benchmarks.overhead [--workloads gpt2 ...] [--rounds 9] [--no-compile] [--ranks 1]

On a GPU the workloads are full size. On a CPU they are scaled down, and the host time spent in each monitor's code is
the figure to read, since whole steps there vary by more than either monitor costs.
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
from contextlib import ExitStack
from itertools import product
from unittest import mock

import lightning.pytorch as L
import torch
import transformers as T
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_throughput import ThroughputMFUCallback, adapter, patches
from lightning_throughput.ranks import Ranks
from tests.distributed.launch import free_port
from tests.helpers import QUIET, Batches, padded

GPU = torch.cuda.is_available()
WARM_UP = BLOCK = 50  # steps: the block is a whole number of log intervals, and ends before our next look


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


class Trained(L.LightningModule):
    flops_per_batch = 1e9

    def __init__(self, net):
        super().__init__()
        self.net, self.marks = net, []

    def training_step(self, batch):
        loss = self.net(**batch)[0]
        self.log("loss", loss)
        return loss

    def on_train_batch_start(self, batch, index):
        if index in (WARM_UP + 5, WARM_UP + 5 + BLOCK):  # just after our second look
            if GPU:
                torch.cuda.synchronize()
            self.marks.append((time.perf_counter(), HOOKS.seconds, WRAPPERS.seconds, COLLECTIVE.seconds))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


class Stopwatch:
    """Adds up the time inside functions, or inside wrappers less what they wrap."""

    def __init__(self):
        self.seconds = 0.0

    def counting(self, function, sign=1):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.perf_counter() - start)
            return result

        return timed

    def inside(self, around):
        return lambda wrapped: self.counting(around(self.counting(wrapped, -1)))

    def inside_optimizer_step(self, around):
        """Our wrapper of the closure runs inside the optimizer, and the model inside that."""

        def with_closure(step, sign):
            return lambda optimizer, closure, *a, **k: step(optimizer, self.counting(closure, sign), *a, **k)

        return lambda step: with_closure(self.counting(around(self.counting(with_closure(step, 1), -1))), -1)


HOOKS, WRAPPERS, COLLECTIVE = Stopwatch(), Stopwatch(), Stopwatch()


def peer():
    def real_and_scored(batch):
        if "attention_mask" in batch:
            return int(batch["attention_mask"].sum()) + int((batch["labels"] != -100).sum())
        return len(batch["labels"])

    return ThroughputMonitor(batch_size_fn=lambda batch: len(batch["labels"]), length_fn=real_and_scored, window_size=2)


class Blank(L.Callback):
    """Has stopwatches wherever we do, with nothing in them, so that their own cost can be taken off."""

    def on_train_start(self, trainer, module):
        self.stack = ExitStack()
        with mock.patch.object(adapter, "patched", lambda owner, name, around: timed_patch(owner, name, lambda f: f)):
            adapter.Loop(trainer, "fit").instrument(None, self.stack, None)

    def on_train_end(self, trainer, module):
        self.stack.close()


MONITORS = {
    "none": lambda: None,
    "blank": Blank,
    "peer": peer,
    "ours": lambda: ThroughputMFUCallback(peak_flops=None if GPU else 1e12, verbose=False),
}
# Whole steps are timed without the stopwatches, of which we would carry far more than the peer.
BLOCKS = [*product(("none", "peer", "ours"), [False]), *product(("blank", "peer", "ours"), [True])]


def timed_patch(owner, name, around):
    inside = WRAPPERS.inside_optimizer_step if name == "optimizer_step" else WRAPPERS.inside
    return patches.patched(owner, name, inside(around))


def one_block(net, batches, monitor, stopwatches, log_every, ranks):
    """Seconds a step, and those of them in the monitor's hooks, its wrappers and its collective."""
    callback, module = MONITORS[monitor](), Trained(net)
    adapter.patched = timed_patch if stopwatches else patches.patched
    for hook in ("on_train_batch_start", "on_train_batch_end") if stopwatches else ():
        setattr(callback, hook, HOOKS.counting(getattr(callback, hook)))
    steps = WARM_UP + BLOCK + 6
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            **{**QUIET, "accelerator": "auto" if GPU else "cpu"},
            devices=ranks,
            precision="bf16-mixed" if GPU else "32-true",
            max_epochs=1,
            log_every_n_steps=log_every,
            logger=TensorBoardLogger(folder),
            callbacks=[callback] if callback else [],
        ).fit(module, Batches([batches[step % len(batches)] for step in range(steps)]))
    return [(end - start) / BLOCK for start, end in zip(*module.marks)]


def spread(values, unit, digits=0):
    low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
    return f"{middle * unit:.{digits}f} ({low * unit:.{digits}f} to {high * unit:.{digits}f})"


def figures(rounds):
    plain = [r["none", False][0] for r in rounds]
    yield f"{statistics.median(plain) * 1e3:.1f}"
    for monitor in ("peer", "ours"):
        yield spread([r[monitor, False][0] / seconds - 1 for r, seconds in zip(rounds, plain)], 100, 1)
    for monitor, part in (("peer", 1), ("ours", 1), ("ours", 3), ("ours", 2)):
        yield spread([r[monitor, True][part] - r["blank", True][part] for r in rounds], 1e6)


def measure(options):
    Ranks._all_reduce = COLLECTIVE.counting(Ranks._all_reduce)
    for name, compiled in product(options.workloads, (False,) if options.no_compile else (False, True)):
        if compiled and name in ("hooks", "shapes"):
            continue
        net, batches = WORKLOADS[name]()
        if GPU:  # on the device already, so that copies do not drown the difference
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            batches = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
        torch.compiler.reset()
        net = torch.compile(net) if compiled else net  # dynamic=True fails under DDP, in torch itself
        for log_every in (50, 1):
            rounds = []
            for number in range(options.rounds):
                order = random.Random(number).sample(BLOCKS, len(BLOCKS))
                rounds.append({block: one_block(net, batches, *block, log_every, options.worker) for block in order})
            cells = [name, "compiled" if compiled else "eager", options.worker, log_every, *figures(rounds)]
            if os.environ.get("LOCAL_RANK", "0") == "0":
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2] if torch.cuda.device_count() != 1 else [1])
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.worker:
        measure(options)
        return
    print("Medians, with quartiles.\n")
    columns = "Workload | Mode | Ranks | Log every | Step, ms | Peer slows, % | We slow, %"
    print(f"| {columns} | Its hooks, us | Our hooks, us | Of that, the collective | Our wrappers, us |")
    print("|---" * 11 + "|", flush=True)
    for ranks in options.ranks:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--worker={ranks}"]
        shared = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        workers = [subprocess.Popen(command, env={**shared, "LOCAL_RANK": str(rank)}) for rank in range(ranks)]
        if {worker.wait() for worker in workers} != {0}:
            sys.exit(f"The benchmark failed with --ranks {ranks}")


if __name__ == "__main__":
    main()
