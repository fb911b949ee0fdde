"""What each of two gloo ranks runs under torchrun. It writes what it found to rank<N>.json."""

import json
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from lightning_throughput import Monitor, TransformersCallback
from lightning_throughput.hardware.machine import Machine
from tests.helpers import PEAK, our_warnings
from tests.integrations.loops import LOOPS, Job, JobTrainer, nothing, train
from tests.integrations.test_plain import Loop, data, net
from tests.versions import FSDP2_ON_CPU


class Impatient(Machine):
    patience = timedelta(seconds=3)


def same_job(loop):
    run = train(loop, epochs=2, accumulate=2, validates=True)
    assert not run.warnings, run.warnings
    return run.summary.totals


def fsdp2():
    torch.manual_seed(0)
    job = Job()
    for module in (*job.net.model.layers, job.net):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = job.optimizer(job.net)
    with Monitor(job.net, optimizer, log_every_n_steps=2, **job.arguments) as monitor:
        for batch in monitor.track(job.loader()):
            job.net(**batch).loss.backward()
            optimizer.step()
    return monitor.summary.totals


def tensor_parallel(names, gives_mesh):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (1, 2) if gives_mesh else (2,), mesh_dim_names=names)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    loop = Loop(parallelize_module(net(), mesh["tp"] if gives_mesh else mesh, plan))
    with loop.monitor(mesh=mesh if gives_mesh else None) as monitor:
        for batch in monitor.track(data(6)):
            loop.step(batch)
    return monitor.summary.totals


def own_data(batches):
    torch.manual_seed(dist.get_rank())
    return data(batches)


def exact_state():
    loop = Loop(DistributedDataParallel(net()))
    with loop.monitor(log_every_n_steps=50) as monitor:
        for batch in monitor.track(own_data(3)):
            loop.step(batch)
            state = monitor.state_dict()
    return state


def rank_zero_loads_alone():
    loop = Loop(DistributedDataParallel(net()))
    with loop.monitor() as monitor:
        if dist.get_rank() == 0:
            monitor.load_state_dict({"version": 1, "seen": {"batches": 3, "samples": 24, "flops": 0}, "steps": 3})
        for batch in monitor.track(own_data(4)):
            loop.step(batch)
    return monitor.summary.totals


def rank_zero_pauses_and_saves_alone():
    loop, states = Loop(DistributedDataParallel(net())), []
    with loop.monitor() as monitor:
        for batch in monitor.track(own_data(6)):
            loop.step(batch)
            if dist.get_rank() == 0:
                with monitor.pause("checkpoint"):
                    states.append(monitor.state_dict()["seen"].get("samples"))
            dist.barrier()
    return {"saved": states, "totals": monitor.summary.totals, "rows": loop.log["seen/samples"]}


def uneven_inputs():
    loop = Loop(DistributedDataParallel(net()))
    with loop.monitor() as monitor, loop.model.join():
        for batch in monitor.track(own_data(3 + 4 * dist.get_rank())):
            loop.step(batch)
    return "finished"


def transformers_saves():
    torch.manual_seed(0)
    job = Job(log_every=50)
    JobTrainer(job, TransformersCallback(peak_flops=PEAK), save_strategy="steps", save_steps=4).train()
    dist.barrier()
    return json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["stateful_callbacks"]


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    scenarios = {loop: lambda loop=loop: same_job(loop) for loop in LOOPS}
    scenarios |= {
        "fsdp2": fsdp2 if FSDP2_ON_CPU else nothing,
        "given mesh": lambda: tensor_parallel(("dp", "tp"), gives_mesh=True),
        "named mesh": lambda: tensor_parallel(("tp",), gives_mesh=False),
        "unnamed mesh": lambda: tensor_parallel(None, gives_mesh=False),
        "exact state": exact_state,
        "loads alone": rank_zero_loads_alone,
        "uneven": uneven_inputs,
        "transformers saves": transformers_saves,
        "alone": rank_zero_pauses_and_saves_alone,
    }
    results = {}
    for name, scenario in scenarios.items():
        if name == "alone":
            Monitor.machine = Impatient()
        dist.barrier()
        with our_warnings() as messages:
            result = scenario()
        results[name] = {"result": result, "messages": messages}
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main()
