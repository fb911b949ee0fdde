"""Workloads that could make a monitor slow, each at its usual size and at ten times that.

python -m tests.benchmarks.odd_workloads [case ...]

Each runs with and without the callback in two threads that take turns, so that both meet the same machine. The time is
that of whole calls of the Trainer, with set-up, observed steps and the summary. The model is a small Llama.
"""

import copy
import logging
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_throughput import ThroughputMFUCallback
from tests import models as M
from tests.helpers import Batches, Module, Rows, make_trainer, padded

BATCHES = 2048
TEXT = padded([64, 64, 40, 20])
CASES = {}


def case(name):
    """A case takes its size, a model and a function that makes a Trainer, and runs."""
    return lambda run: CASES.setdefault(name, run)


def with_metadata(net, trainer, metadata):
    def step(net, batch):
        return M.lm_loss(net, {key: batch[key] for key in TEXT})

    class Loader(Batches):
        def __iter__(self):
            return ({**TEXT, "metadata": metadata[number % len(metadata)]} for number in self.batches)

    module = Module(net, step)
    module.transfer_batch_to_device = lambda batch, *_: batch  # Lightning's own walk would hide ours
    trainer().fit(module, Loader(range(BATCHES)))


@case("A head on a random 15% of positions, accumulation 64")
def random_head(size, net, trainer):
    def step(net, batch):
        is_scored = torch.rand(4, 64, generator=generator) < 0.15
        hidden = net.model(batch["input_ids"], attention_mask=batch["attention_mask"])[0]
        return F.cross_entropy(net.lm_head(hidden[is_scored]), batch["input_ids"][is_scored])

    generator = torch.Generator().manual_seed(0)
    trainer(accumulate_grad_batches=64 * size, log_every_n_steps=1).fit(Module(net, step), Batches([TEXT] * BATCHES))


@case("A loss that only the head's gradient describes")
def soft_labels(size, net, trainer):
    def step(net, batch):
        is_scored = torch.rand(4, 64, generator=generator) < 0.5
        return -(net(batch["input_ids"], batch["attention_mask"]).logits.log_softmax(-1).mean(-1)[is_scored]).sum()

    generator = torch.Generator().manual_seed(0)
    net.resize_token_embeddings(200 * size, mean_resizing=False)
    trainer().fit(Module(net, step), Batches([TEXT] * BATCHES))


@case("32 lists of up to 512 offsets in each batch")
def offsets(size, net, trainer):
    rng, pairs = random.Random(0), [(i, i + 1) for i in range(512 * size)]
    with_metadata(net, trainer, [[pairs[: rng.randint(1, len(pairs))] for _ in range(32)] for _ in range(200)])


@case("32 tensors of entity spans in each batch")
def spans(size, net, trainer):
    rng = random.Random(0)
    with_metadata(
        net, trainer, [[torch.zeros(rng.randint(1, 9), 2).long() for _ in range(32 * size)] for _ in range(200)]
    )


@case("A logger that takes 100 ms a call, every 50 steps")
def slow_logger(size, net, trainer):
    class Slow(Rows):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.1 * size)

    class Logging(Module):
        def training_step(self, batch, index):
            self.log("loss", loss := super().training_step(batch, index))
            return loss

    trainer(logger=Slow()).fit(Logging(net, M.lm_loss), Batches([TEXT] * 2000))


@case('97 calls of predict on one batch, peak_flops="measure"')
def predictions(size, net, trainer):
    module, predicting = Module(net, M.lm_loss), trainer(peak_flops="measure")
    for _ in range(97 * size):
        predicting.predict(module, Batches([TEXT]))


@case("PyTorchProfiler on its default schedule")
def profiled(size, net, trainer):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3 * size, repeat=1)
    profiler = PyTorchProfiler(schedule=schedule, export_to_chrome=False, record_module_names=False)
    trainer(profiler=profiler).fit(Module(net, M.lm_loss), Batches([TEXT] * BATCHES))


class Turns(L.Callback):
    """Hands the core to the other thread after every few batches, and counts the seconds of its own turns."""

    def __init__(self):
        self.gate, self.other, self.is_done = threading.Semaphore(0), None, False
        self.seconds, self.batches = 0.0, 0

    def take(self):
        self.gate.acquire()
        self.seconds -= time.perf_counter()

    def give(self):
        self.seconds += time.perf_counter()
        (self if self.other.is_done else self.other).gate.release()

    def on_train_batch_end(self, *_, **__):
        self.batches += 1
        if self.batches % 8 == 0 and not torch.autograd._profiler_enabled():  # two cannot record at once
            self.give()
            self.take()

    on_predict_batch_end = on_train_batch_end


def compare(run, size):
    """The seconds without the callback and with it."""
    net = M.llama(hidden_size=128, intermediate_size=256, head_dim=32)
    plain, watched = Turns(), Turns()
    plain.other, watched.other = watched, plain

    def work(turns, net):
        def trainer(peak_flops=1e12, **options):
            ours = [ThroughputMFUCallback(peak_flops=peak_flops, verbose=False)] if turns is watched else []
            return make_trainer(turns, *ours, **{"log_every_n_steps": 50, **options})

        turns.take()
        try:
            run(size, net, trainer)
        finally:
            turns.give()
            turns.is_done = True

    with ThreadPoolExecutor(2) as pool:
        done = pool.map(work, (plain, watched), (net, copy.deepcopy(net)))
        plain.gate.release()
        list(done)
    return plain.seconds, watched.seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # Imports and the measuring of the peak happen once in a process, and are given apart.
    make_trainer(ThroughputMFUCallback(peak_flops="measure", verbose=False)).fit(
        Module(M.llama(), M.lm_loss), Batches([TEXT])
    )
    print("| Workload | Size | Seconds without us | Slowdown |\n|---|---|---|---|")
    for name, run in CASES.items():
        if any(word.lower() in name.lower() for word in sys.argv[1:] or [""]):
            for size in (1, 10):
                plain, watched = compare(run, size)
                print(f"| {name} | {size}x | {plain:.1f} | {watched / plain - 1:.1%} |", flush=True)
