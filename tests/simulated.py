"""Machines on which each operator takes a time that the test has chosen."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_throughput.hardware.clock import EventClock
from tests.helpers import FakeTime, Module, fit

SIDE = 256
MATMUL_FLOPS = 2 * SIDE**3
TENSOR_BYTES = 4 * SIDE**2


class Priced(TorchDispatchMode):
    """Tells `run(name, seconds)` of each operator of the training thread. Those not in `prices` take no time."""

    def __init__(self, run, prices):
        super().__init__()
        self.run, self.prices = run, prices

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.run(name, self.prices.get(name, 0.0))
        return func(*args, **(kwargs or {}))


class Cpu(FakeTime):
    def run(self, name, seconds):
        self.now += seconds


class Gpu(FakeTime):
    """`now` is the host's time. Launching a kernel takes `launch` of it, and the queue holds so many kernels."""

    launch, queue_length = 0.0, 1024
    syncs = ("_local_scalar_dense", "nonzero", "index")

    def __init__(self):
        self.busy_until, self.queue, self.waits = 0.0, [], []
        self.events = 0

    def clock(self, device):
        return EventClock(device)

    def run(self, name, seconds):
        if seconds:
            self.now += self.launch
            self.busy_until = max(self.busy_until, self.now) + seconds
            self.queue = [*self.queue[1 - self.queue_length :], self.busy_until]
            if len(self.queue) == self.queue_length:
                self.now = max(self.now, self.queue[0])
        if name in self.syncs:
            self.now = max(self.now, self.busy_until)

    def event(gpu, enable_timing):
        class Event:
            def record(self, stream):
                self.time = max(gpu.now, gpu.busy_until)

            def query(self):
                return gpu.now >= self.time

            def synchronize(self):
                gpu.waits.append(self.time)
                gpu.now = max(gpu.now, self.time)

            def elapsed_time(self, end):
                assert self.query() and end.query(), "CUDA raises for an event that has not been reached"
                return 1000 * (end.time - self.time)

        gpu.events += 1
        return Event()


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear():
    return nn.Linear(SIDE, SIDE, bias=False)


def sandwich(middle=None):
    """Five matmuls a step: two forward, two for the weights' gradients, and one for the second layer's input."""
    return nn.Sequential(linear(), middle or nn.Identity(), linear())


def forward(net, batch):
    return net(batch).sum()


def train(machine, module, prices=None, steps=20, trainer=None, loader=None, **options):
    """A matmul takes 1 s, which is the peak, unless `prices` says otherwise."""
    module = module if isinstance(module, Module) else Module(module, forward)
    options = {"peak_flops": MATMUL_FLOPS, **options}
    with Priced(machine.run, {"mm": 1.0, **(prices or {})}):
        batches = loader or [torch.ones(SIDE, SIDE)] * steps
        run = fit(module, batches, {"log_every_n_steps": 50, **(trainer or {})}, **options)
    return run


def causes(summary):
    return [finding.cause for finding in summary.findings]
