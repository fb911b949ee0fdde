"""Costs apart from the ordinary step: observing, importing, memory, many ranks, the sampler and large configs.

python -m tests.benchmarks.costs [observation import memory ranks sampler config]
"""

import gc
import logging
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
import warnings
from itertools import pairwise

import numpy as np
import torch
import transformers as T
from lightning.pytorch.callbacks import LambdaCallback

from lightning_throughput import LengthAwareSampler, ThroughputMFUCallback, flops_per_token
from lightning_throughput.engine import metrics
from lightning_throughput.engine.interval import reduce_records
from lightning_throughput.engine.packing import Packing
from lightning_throughput.engine.records import Flops, Phase, RankState, StepRecord
from lightning_throughput.units import all_units
from tests import models as M
from tests.helpers import PEAK, Batches, Module, fit, make_trainer, padded


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def time_observed_steps(net, longest):
    """Each observed step against the same batch when it comes round again."""
    rng, marks, observed = random.Random(0), [], []
    batches = [padded([rng.randint(longest // 6, longest) for _ in range(4)]) for _ in range(100)]

    def step(net, batch):
        marks.append(time.perf_counter())
        observed.append(torch._C._len_torch_dispatch_stack() > 0)
        return M.lm_loss(net, batch)

    make_trainer().fit(Module(net, M.lm_loss), Batches(batches[:3]))
    gc.collect()  # the imports owe a full collection, which would fall in any step, observed or not
    fit(Module(net, step), batches * 20, {"log_every_n_steps": 50})
    seconds = [end - start for start, end in pairwise(marks)]
    extra = [seconds[i] - statistics.median(seconds[i % 100 :: 100]) for i in range(len(seconds)) if observed[i]]
    typical = statistics.median(seconds)
    print(f"Observed {len(extra)} of 2,000 steps of {typical * 1e3:.0f} ms")
    print(
        f"Each took {1 + statistics.median(extra) / typical:.1f} steps; the run, {sum(extra) / sum(seconds):.2%} more"
    )


def observation():
    net = M.llama(hidden_size=128, intermediate_size=512, head_dim=32)
    time_observed_steps(net, longest=96)
    time_observed_steps(M.llama(), longest=24)  # launch-bound

    peaks = []
    for callbacks in ([], [ThroughputMFUCallback(peak_flops=PEAK, verbose=False)]):
        with torch.profiler.profile(profile_memory=True) as profile:
            make_trainer(*callbacks).fit(Module(net, M.lm_loss), Batches([padded([512, 300, 100, 50])] * 2))
        events = sorted(
            (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
        )
        peaks.append(np.cumsum([event.nbytes() for event in events]).max())
        net.zero_grad()
    print(f"Peak tensor memory while observed: {peaks[1] / peaks[0] - 1:+.2%} of {peaks[0] / 2**20:.0f} MiB")


def importing():
    code = "import time, lightning; t = time.time(); from lightning_throughput import *; print(time.time() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"Importing after Lightning: {statistics.median(seconds) * 1e3:.0f} ms")


def memory():
    class Shapes(Batches):
        def __iter__(self):
            return ({"input_ids": torch.ones(1 + i % 97, 1 + i % 1009, dtype=torch.long)} for i in self.batches)

    def census(trainer, module, outputs, batch, index):
        if index in (10_239, 99_839):  # at the same point of the backlog's cycle
            gc.collect()
            held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*lightning_throughput/*")])
            sizes.append(sum(trace.size for trace in held.traces) / 2**20)

    sizes = []
    tracemalloc.start()
    module = Module(torch.nn.Linear(1, 1), lambda net, batch: net(batch["input_ids"][..., None].float()).mean() * 0)
    fit(
        module, Shapes(range(100_000)), {"log_every_n_steps": 10**9}, others=[LambdaCallback(on_train_batch_end=census)]
    )
    tracemalloc.stop()
    print(f"Held by the package: {sizes[0]:.2f} MiB at step 10,000 and {sizes[1]:.2f} MiB at step 100,000")


def ranks():
    units, seconds = all_units(()), dict.fromkeys((Phase.DATA_WAIT, Phase.FORWARD, Phase.BACKWARD), 1.0)
    records = [StepRecord({"samples": 8, "tokens": 4096}, Flops(*[1.0] * 7), seconds)] * 50
    for count in (8, 4096):
        packing = Packing(units, count)
        summed = sum(packing.pack(records, RankState(1e15), rank) for rank in range(count))

        def log_step(summed=summed, packing=packing):
            packing.pack(records, RankState(1e15), 0)
            metrics.rates(reduce_records(packing.unpack(summed, 50), {unit.name: 1 for unit in units}), units)

        taken = statistics.median(timed(log_step)[1] for _ in range(21))
        print(f"{count} ranks, 50 steps: {summed.nbytes / 1e3:,.0f} kB, {taken * 1e3:.1f} ms to pack and reduce")


def sampler():
    for count in (20_000, 10_000_000):
        lengths = np.random.default_rng(0).lognormal(5, 1, count).astype(int) + 1
        ordered = LengthAwareSampler(lengths, 16)
        _, seconds = timed(lambda ordered=ordered: sum(1 for _ in ordered))
        padding = ordered.stats.padding_tokens
        print(
            f"{count:,} log-normal lengths: {padding / (padding + lengths.sum()):.1%} padding, {seconds:.2f} s an epoch"
        )


def config():
    llama = T.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=80,
        vocab_size=128256,
    )
    for name, large in (("Llama 70B", llama), ("DeepSeek-V3", T.DeepseekV3Config())):
        flops, seconds = timed(lambda large=large: flops_per_token(large, 8192))
        print(f"{name} at 8,192 tokens: {flops / 1e9:.1f} GFLOP a token, in {seconds:.1f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    parts = {
        "observation": observation,
        "import": importing,
        "memory": memory,
        "ranks": ranks,
        "sampler": sampler,
        "config": config,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
