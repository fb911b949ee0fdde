"""One training job, written for each of the four loops."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
import transformers as T
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, default_collate

from lightning_throughput import Monitor, ThroughputMFUCallback, TransformersCallback
from tests.helpers import PEAK, Batches, Module, Rows, make_trainer, our_warnings, padded
from tests.models import ROTARY, llama, llama_flops

WIDTH, PROMPT, BATCH_SIZE = 8, 2, 2
LENGTHS = [3, 8, 5, 6, 8, 4, 7, 7] * 3  # 24 rows, 144 tokens


def rows(lengths=LENGTHS):
    return [{key: value[0] for key, value in padded([length], WIDTH, PROMPT).items()} for length in lengths]


def hand_count(lengths=LENGTHS):
    """The totals of the tiny Llama. Its attention gets a mask and runs the whole causal triangle of each row."""
    tokens, positions = sum(lengths), WIDTH * len(lengths)
    pairs = len(lengths) * WIDTH * (WIDTH + 1) // 2
    return {
        "samples": len(lengths),
        "tokens": tokens,
        "padding_tokens": positions - tokens,
        "loss_tokens": tokens - PROMPT * len(lengths),
        "flops": pytest.approx(llama_flops(positions, pairs), rel=ROTARY),
    }


def nothing(*_):
    pass


@dataclass
class Job:
    net: torch.nn.Module = field(default_factory=llama)
    rows: list = field(default_factory=rows)
    epochs: int = 1
    accumulate: int = 1
    log_every: int = 2
    workers: int = 0
    validates: bool = False  # on two batches, after each epoch
    on_fetch: Callable = nothing
    on_forward: Callable = nothing  # gets the loop's own object: the trainer or the monitor
    on_optimizer: Callable = nothing
    on_validation_batch: Callable = nothing
    is_measured: bool = True
    options: dict = field(default_factory=dict)

    @property
    def arguments(self):
        return {"peak_flops": PEAK, "verbose": False, **self.options}

    def collate(self, batch):
        self.on_fetch()
        return default_collate(batch)

    def loader(self):
        sampler = DistributedSampler(self.rows, shuffle=False) if dist.is_initialized() else None
        return DataLoader(self.rows, BATCH_SIZE, sampler=sampler, num_workers=self.workers, collate_fn=self.collate)

    def validation_batches(self):
        return Batches([default_collate(self.rows[:BATCH_SIZE])] * 2)

    def optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
        optimizer.register_step_post_hook(lambda *_: self.on_optimizer())
        return optimizer

    def loss(self, model, batch, owner):
        if torch.is_grad_enabled():
            self.on_forward(owner)
        else:
            self.on_validation_batch()
        return model(**batch).loss


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


class _Module(Module):
    def __init__(self, job):
        super().__init__(job.net, optimizer=job.optimizer)
        self.loss = job.loss

    def training_step(self, batch, index):
        return self.loss(self.net, batch, self.trainer) + self.lone


def in_lightning(job):
    callback = ThroughputMFUCallback(**job.arguments)
    trainer = make_trainer(
        *[callback] * job.is_measured,
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        log_every_n_steps=job.log_every,
        devices=world_size(),
        strategy="ddp" if world_size() > 1 else "auto",
    )
    trainer.fit(_Module(job), job.loader(), job.validation_batches() if job.validates else None)
    return callback, trainer.logger


def _own_loop(job, model, optimizer, loader, backward, log):
    monitor = Monitor(model, optimizer, log=log, log_every_n_steps=job.log_every, **job.arguments)
    with monitor if job.is_measured else nullcontext():
        batches = monitor.track(loader) if job.is_measured else loader
        for _ in range(job.epochs):
            for index, batch in enumerate(batches):
                backward(job.loss(model, batch, monitor) / job.accumulate)
                if (index + 1) % job.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            if job.validates:
                model.eval()
                with torch.no_grad():
                    for batch in job.validation_batches():
                        job.loss(model, batch, monitor)
                model.train()
    return monitor


def in_torch(job):
    log = Rows()
    model = DistributedDataParallel(job.net) if world_size() > 1 else job.net
    return _own_loop(job, model, job.optimizer(model), job.loader(), torch.Tensor.backward, log.log_metrics), log


def in_fabric(job):
    log = Rows()
    strategy = "ddp" if world_size() > 1 else "auto"
    fabric = L.Fabric(accelerator="cpu", devices=world_size(), strategy=strategy, loggers=log)
    fabric.launch()
    model, optimizer = fabric.setup(job.net, job.optimizer(job.net))
    loader = fabric.setup_dataloaders(job.loader(), use_distributed_sampler=False)
    return _own_loop(job, model, optimizer, loader, fabric.backward, fabric.log_dict), log


class JobTrainer(T.Trainer):
    def __init__(self, job, *callbacks, **arguments):
        defaults = {
            "output_dir": "out",
            "use_cpu": True,
            "per_device_train_batch_size": BATCH_SIZE,
            "per_device_eval_batch_size": BATCH_SIZE,
            "gradient_accumulation_steps": job.accumulate,
            "num_train_epochs": job.epochs,
            "dataloader_num_workers": job.workers,
            "logging_steps": job.log_every,
            "eval_strategy": "epoch" if job.validates else "no",
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "ddp_find_unused_parameters": False,
        }
        super().__init__(
            job.net,
            T.TrainingArguments(**{**defaults, **arguments}),
            data_collator=job.collate,
            train_dataset=job.rows,
            eval_dataset=job.rows[: 2 * BATCH_SIZE * world_size()],
            callbacks=list(callbacks),
            optimizers=(job.optimizer(job.net), None),
        )
        self.job = job

    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        loss = self.job.loss(model, inputs, self)
        return (loss, {}) if return_outputs else loss

    @property
    def logged(self):
        log = Rows()
        log.rows = self.state.log_history
        return log


def in_transformers(job):
    callback = TransformersCallback(**job.arguments)
    trainer = JobTrainer(job, *[callback] * job.is_measured)
    trainer.train()
    return callback, trainer.logged


LOOPS = {"lightning": in_lightning, "fabric": in_fabric, "torch": in_torch, "transformers": in_transformers}


def train(loop, **fields):
    torch.manual_seed(0)
    job = Job(**fields)
    with our_warnings() as messages:
        measurer, log = LOOPS[loop](job)
    return SimpleNamespace(job=job, measurer=measurer, summary=measurer.summary, log=log, warnings=messages)
