"""What each rank runs. A scenario's result goes to rank<N>.json."""

import gc
import json
import os
import sys
from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_throughput import BatchCounts, LengthAwareSampler, ThroughputMFUCallback
from tests.faults import BETWEEN_RANKS, STAGES, broken
from tests.helpers import PEAK, Batches, FakeTime, Module, fit, make_trainer, our_warnings, padded
from tests.models import Tiny, llama, lm_loss, next_token_loss
from tests.versions import FSDP2_ON_CPU

RANK = int(os.environ.get("NODE_RANK", os.environ.get("LOCAL_RANK", 0)))
time = FakeTime()


class Impatient(FakeTime):
    patience = timedelta(seconds=3)


def own_tokens(rows, width, rank=RANK):
    return {"input_ids": torch.randint(1, 100, (rows, width), generator=torch.Generator().manual_seed(rank))}


def on_two_ranks(module, batches, trainer=None, **options):
    run = fit(module, batches, {"devices": 2, "strategy": "ddp", **(trainer or {})}, **options)
    metrics = {key: value.item() for key, value in run.trainer.callback_metrics.items()}
    return {**asdict(run.summary), "metrics": metrics, "warnings": run.warnings, "steps": run.trainer.global_step}


def taking(forward=1.0, backward=0.0):
    def step(net, batch):
        time.spend(forward)
        loss = torch.ones((), requires_grad=True) * 1
        loss.register_hook(lambda _: time.spend(backward))
        return loss

    return Module(step=step)


def mlp():
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))


def per_position(net, batch):
    time.spend(1)
    return net(torch.ones(batch["input_ids"].numel(), 16, requires_grad=True)).sum()


BATCH = [padded([6, 4]), padded([10, 10, 10])][RANK % 2]
DDP = {}


def in_ddp(scenario):
    DDP[scenario.__name__] = scenario


def ddp():
    """All those marked `in_ddp` in one pair of processes, since starting them takes longer than all the fits."""
    return {name: scenario() for name, scenario in DDP.items()}


@in_ddp
def unequal():
    return on_two_ranks(Module(mlp(), per_position), [BATCH] * 6, peak_flops=[1e6, 2e6][RANK])


@in_ddp
def sixty():
    return on_two_ranks(taking(), [BATCH] * 4, flops=lambda batch: 0.6 * PEAK)


@in_ddp
def mixed():
    return on_two_ranks(taking(), [[BATCH, torch.zeros(2, 8, 3, 4, 4)][RANK]] * 4)


@in_ddp
def failing_count():
    return on_two_ranks(taking(), [BATCH] * 4, count=lambda batch: BatchCounts(2 / (1 - RANK)))


@in_ddp
def no_peak():
    return on_two_ranks(taking(), [BATCH] * 4, peak_flops=None)


@in_ddp
def straggler():
    return on_two_ranks(taking(*[(1, 5), (4, 2)][RANK]), [BATCH] * 20)


@in_ddp
def overloaded():
    return on_two_ranks(taking(*[(3, 6), (1, 8)][RANK]), [BATCH] * 20, flops=lambda batch: [3, 1][RANK])


@in_ddp
def healthy():
    return on_two_ranks(taking(1, 2), [own_tokens(2, 4)] * 20)


@in_ddp
def benchmark():
    return on_two_ranks(taking(), [BATCH] * 20, benchmark_steps=3)


@in_ddp
def left_out():
    def sharing_the_slow_step(net, batch):  # only rank 1 meets a new shape, but both wait for its observation
        batch["input_ids"].sum()
        time.spend(50 if module.global_step == 4 else 1)

    module = Module(step=sharing_the_slow_step)
    return on_two_ranks(module, [own_tokens(2, 4 + (RANK and step == 4)) for step in range(8)])


@in_ddp
def collectives():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        on_two_ranks(taking(), [BATCH] * 100, {"log_every_n_steps": 50})
    return sum(call.args[0].dtype == torch.float64 for call in all_reduce.call_args_list)


@in_ddp
def checkpoint():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=7)
    on_two_ranks(taking(), [BATCH] * 10, {"log_every_n_steps": 4, "enable_checkpointing": True}, others=[saver])
    return os.path.abspath("step=7.ckpt")


@in_ddp
def held_back():
    stop = LambdaCallback(on_train_batch_start=lambda trainer, *_: setattr(trainer, "should_stop", RANK == 1))
    return on_two_ranks(taking(), [BATCH] * 10, {"min_steps": 10, "log_every_n_steps": 4}, others=[stop])


@in_ddp
def sampled():
    indices = []
    loader = DataLoader(range(42), 4, sampler=LengthAwareSampler(range(0, 4200, 100), 4))
    on_two_ranks(Module(step=lambda net, batch: indices.append(batch.tolist())), loader)
    return indices


@in_ddp
def tested():
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK), devices=2, strategy="ddp")
    trainer.test(Module(step=lambda net, batch: time.spend(1)), Batches([BATCH] * [4, 6][RANK]))
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


@in_ddp
def other_settings():
    units = {"seconds": lambda batch: 0.5} if RANK == 0 else None
    return on_two_ranks(taking(), [BATCH] * 20, {"log_every_n_steps": [5, 50][RANK]}, units=units)


@in_ddp
def odd_config():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    module = Module(mlp(), per_position)
    module.config = Attributes(width=16) if RANK else None
    return on_two_ranks(module, [BATCH] * 4)


@in_ddp
def on_one_rank_only():
    results = []
    for has_callback in (0, 1):
        callback = ThroughputMFUCallback(peak_flops=PEAK)
        callback.machine = Impatient()
        trainer = make_trainer(*[callback] * (has_callback == RANK), devices=2, strategy="ddp")
        with our_warnings() as messages:
            trainer.fit(Module(), Batches([BATCH] * 6))
        results.append({"steps": trainer.global_step, "warnings": messages})
    return [*results, on_two_ranks(taking(), [BATCH] * 4)]


@in_ddp
def stale_keys():
    """torchrun's store outlives a restart, and the run before may have died at any point."""
    store = dist.PrefixStore("lightning_throughput", dist.distributed_c10d._get_default_store())
    store.append("askers", " gone ")
    for key in ("answer/gone", "start/1/verdict", "end/1/verdict", "checkpoint/1/verdict", "said/MFU is absent"):
        store.set(key, "1")
    return on_two_ranks(taking(), [BATCH] * 4, peak_flops=None)


@in_ddp
def context_parallel():
    def step(net, batch):
        return lm_loss(net, {"input_ids": batch["input_ids"][:, 16 * RANK :][:, :16]})

    batch = {"input_ids": torch.arange(64).view(2, 32).flip(1)}
    return on_two_ranks(Module(llama(), step, lambda module: torch.optim.SGD(module.parameters())), [batch] * 4)


@in_ddp
def identical_data():
    return on_two_ranks(Module(llama(), lm_loss), [{"input_ids": torch.arange(64).view(2, 32).flip(1)}] * 4)


@in_ddp
def budget():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        result = on_two_ranks(taking(), [BATCH] * 400, {"log_every_n_steps": 1000}, stop_at={"tokens": 40 * 300 + 1})
    exchanges = sum(call.args[0].dtype == torch.float64 and len(call.args[0]) > 1 for call in all_reduce.call_args_list)
    return {**result, "exchanges": exchanges}


@in_ddp
def faults():
    results = {}
    for rank, stage in product((0, 1), STAGES | BETWEEN_RANKS):
        saver = ModelCheckpoint(f"{rank} {stage}", every_n_train_steps=3)
        trainer = {"devices": 2, "strategy": "ddp", "log_every_n_steps": 2, "enable_checkpointing": True}
        with broken(stage) if rank == RANK else nullcontext():
            run = fit(Module(Tiny(), next_token_loss), [BATCH] * 5, trainer, others=[saver])
            fit(
                Module(), [BATCH] * 3, {"devices": 2, "strategy": "ddp"}, stop_at={"tokens": 80}
            )  # which must not hang either
        results[f"{rank} {stage}"] = {"steps": run.trainer.global_step, "warnings": run.warnings}
    return results


def spawn():
    callback = ThroughputMFUCallback(peak_flops=PEAK)
    trainer = make_trainer(callback, devices=2, strategy="ddp_spawn")
    trainer.fit(Module(), Batches([own_tokens(2, 4)] * 5))
    return [trainer.callback_metrics["seen/tokens"].item(), callback.summary.totals["tokens"]]


def spawn_unread():
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK), devices=1, strategy="ddp_spawn")
    trainer.fit(Module(), Batches([own_tokens(2, 4)] * 5))
    assert list(Path(os.environ["TMPDIR"]).glob("lightning_throughput*"))
    sys.exit()  # as a script does, with its exit handlers


def two_hosts():
    batch = {**own_tokens(2, 3 + RANK), "video": torch.zeros(2, 8, 3, 16, 16)}
    return on_two_ranks(Module(), [batch] * 5, {"devices": 1, "num_nodes": 2})


class Sharded(Module):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        tensor, data = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        if tensor.size() > 1:
            parallelize_module(self.net, tensor, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        if data.size() > 1:
            fully_shard(self.net, mesh=data)


def on_a_mesh(data, tensor, **options):
    batches, weights = [own_tokens(1, 5 + RANK // tensor, RANK // tensor)] * 4, []
    for watched in (False, True):
        torch.manual_seed(0)
        module = Sharded(mlp(), per_position, lambda module: torch.optim.SGD(module.net.parameters(), lr=1e-3))
        trainer = {
            "devices": data * tensor,
            "strategy": ModelParallelStrategy(data, tensor, process_group_backend="gloo"),
        }
        if watched:
            result = on_two_ranks(module, batches, trainer, **options)
        else:
            make_trainer(**trainer).fit(module, Batches(batches))
        weights.append(module.net[0].weight.to_local().tolist())
    sampled = list(LengthAwareSampler(range(8), 2, shuffle=False))
    return {**result, "untouched": weights[0] == weights[1], "sampled": sampled}


def two_rank_meshes():
    return {
        "tensor": on_a_mesh(1, 2),
        "fsdp2": on_a_mesh(2, 1) if FSDP2_ON_CPU else None,
        "by token": on_a_mesh(1, 2, flops_per_token=3_072),
    }


def four_rank_mesh():
    return on_a_mesh(2, 2)


def fsdp():
    """Lightning's FSDPStrategy refuses the CPU, but torch's wrapper runs there."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    class OnCpu(DDPStrategy):
        def configure_ddp(self):
            self.model.net = FullyShardedDataParallel(
                self.model.net, device_id=torch.device("cpu"), use_orig_params=True
            )

    return on_two_ranks(Module(mlp(), per_position), [own_tokens(1, 5 + RANK)] * 4, {"strategy": OnCpu()})


def failing(error):
    def step(net, batch):
        if RANK == 0 and module.global_step == 6:
            raise error

    class NoBarrier(DDPStrategy):  # Lightning's own barrier after the save would wait for the healthy rank
        def barrier(self, name=None):
            if name != "Trainer.save_checkpoint":
                super().barrier(name)

    module = Module(step=step)
    trainer = {"log_every_n_steps": 4, "strategy": NoBarrier(), "enable_checkpointing": True}
    try:
        on_two_ranks(module, [own_tokens(2, 4)] * 10, trainer, others=[OnExceptionCheckpoint(".")])
    except BaseException as caught:
        return repr(caught)


def exception():
    return failing(ValueError("mine"))


def interrupt():
    return failing(KeyboardInterrupt())


def early_stop():
    ThroughputMFUCallback.machine = Impatient()
    stop = LambdaCallback(
        on_train_batch_end=lambda trainer, *args: setattr(trainer, "should_stop", RANK == 0 and args[-1] == 5)
    )
    try:
        return on_two_ranks(Module(), [own_tokens(2, 4)] * 10, {"log_every_n_steps": 4}, others=[stop])
    except RuntimeError as error:  # the rank that goes on loses its peer, as it would without us
        return str(error)


if __name__ == "__main__":
    ThroughputMFUCallback.machine = time
    gc.freeze()
    result = globals()[sys.argv[1]]()
    Path(f"rank{RANK}.json").write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # a broken process group can hang the interpreter's exit
