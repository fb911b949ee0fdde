"""Ours beside ThroughputMonitor, as errors against values worked out by hand.

python -m tests.benchmarks.accuracy

"Peer" follows its documentation: the batch's shape for sizes, and `measure_flops` once, on a meta-device copy and a
batch like the first. "Peer, by hand" is given the mask's sum and, at every step, the closed form of tests/models.py.
"""

import logging
import os
import random
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from lightning.fabric.utilities.throughput import measure_flops
from lightning.pytorch.callbacks import ThroughputMonitor

from lightning_throughput import ThroughputMFUCallback
from tests import models as M
from tests.distributed.launch import free_port
from tests.helpers import PEAK, Batches, FakeTime, Module, make_trainer, padded

STEPS = 40
time = FakeTime()


def dense(rows, width, mlp=M.MLP):
    return M.llama_flops(rows * width, rows * M.causal_pairs(width), mlp)


def widths():
    rng = random.Random(0)
    return [[rng.randint(8, 128)] * 2 for _ in range(STEPS)]


FULL = [[64, 64]] * STEPS
CASES = {  # the model, its FLOPs, and the row lengths of each rank's batches
    "Full rows": (M.llama, dense, [FULL]),
    "Padded batches": (M.llama, dense, [[[64, 16]] * STEPS]),
    "Unequal ranks": (M.llama, dense, [[[16, 16]] * STEPS, FULL]),
    "Resumed half-way": (M.llama, dense, [FULL]),
    "LoRA": (M.lora, lambda rows, width: M.lora_flops(rows * width, rows * M.causal_pairs(width)), [FULL]),
    "Mixture of experts": (partial(M.mixtral, 8), partial(dense, mlp=2 * M.MLP + 8 * M.WIDTH), [FULL]),
    "Checkpointing": (M.checkpointed, dense, [FULL]),
    "Changing shapes": (M.llama, dense, [widths()]),
}


def meta_flops(build, batch):
    with torch.device("meta"):
        net, ids = build(), torch.zeros(batch["input_ids"].shape, dtype=torch.long)
        try:
            return measure_flops(net, lambda: net(ids).logits, lambda logits: logits.sum())
        except Exception:  # the check for packed rows reads values, and a ready mask skips it
            mask = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool)
            return measure_flops(net, lambda: net(ids, attention_mask=mask).logits, lambda logits: logits.sum())


def train(name, monitor, rank):
    """Lifetime tokens, and FLOPs a second of the whole job. Each step takes one second."""
    build, formula, lengths = CASES[name]
    batches = [padded(rows) for rows in lengths[rank]]

    def step(net, batch):
        time.spend(1)
        if monitor == "by hand":
            module.flops_per_batch = formula(*batch["input_ids"].shape)
        return M.lm_loss(net, batch)

    def callback():
        if monitor == "ours":
            return ThroughputMFUCallback(peak_flops=PEAK, verbose=False)
        length = (
            (lambda b: int(b["attention_mask"].sum())) if monitor == "by hand" else (lambda b: b["input_ids"].numel())
        )
        return ThroughputMonitor(lambda batch: len(batch["input_ids"]), length, window_size=STEPS // 2)

    module = Module(build(), step)
    try:
        module.flops_per_batch = meta_flops(build, batches[0]) if monitor == "peer" else None
    except Exception:
        module.flops_per_batch = None
    options = {"devices": len(lengths), "strategy": "ddp" if len(lengths) > 1 else "auto"}
    with tempfile.TemporaryDirectory() as folder:
        resume = None
        if name.startswith("Resumed"):
            batches, resume = batches[: STEPS // 2], f"{folder}/half.ckpt"
            (first := make_trainer(callback())).fit(module, Batches(batches))
            first.save_checkpoint(resume)
        trainer = make_trainer(callback(), max_epochs=2 if resume else 1, **options)
        trainer.fit(module, Batches(batches), ckpt_path=resume)
    log = trainer.logger
    if rank:
        return None
    if monitor == "ours":
        return log["seen/tokens"][-1], log["seen/flops"][-1] / STEPS
    per_device = log["train/device/flops_per_sec"]
    return log["train/lengths"][-1] * len(lengths), sum(per_device) / len(per_device) * len(
        lengths
    ) if per_device else None


def row(name, rank=0):
    _, formula, lengths = CASES[name]
    every = [rows for ranks in lengths for rows in ranks]
    truth = sum(map(sum, every)), sum(formula(len(rows), max(rows)) for rows in every) / STEPS
    results = [train(name, monitor, rank) for monitor in ("ours", "peer", "by hand")]
    if rank == 0:
        errors = [result[i] and result[i] / truth[i] - 1 for i in (0, 1) for result in results]
        cells = ["fails" if error is None else f"{error:+.1%}" if abs(error) >= 5e-4 else "0" for error in errors]
        print("| " + " | ".join([name, *cells]) + " |", flush=True)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ThroughputMFUCallback.machine = time
    fake = SimpleNamespace(perf_counter=lambda: time.now)
    mock.patch("lightning.pytorch.callbacks.throughput_monitor.time", fake).start()
    if len(sys.argv) > 1:
        row(sys.argv[1], int(os.environ["LOCAL_RANK"]))
        return
    print("| Case | Tokens: ours | peer | peer, by hand | FLOPs: ours | peer | peer, by hand |\n" + "|---" * 7 + "|")
    for name, (_, _, lengths) in CASES.items():
        if len(lengths) == 1:
            row(name)
            continue
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [sys.executable, "-m", __spec__.name, name]
        for worker in [subprocess.Popen(command, env={**shared, "LOCAL_RANK": str(rank)}) for rank in (0, 1)]:
            worker.wait()


if __name__ == "__main__":
    main()
