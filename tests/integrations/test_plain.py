"""The many ways to write a loop by hand."""

import itertools
import threading
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from lightning_throughput import Monitor, RunSummary, ThroughputMFUCallback
from tests.helpers import PEAK, Rows, our_warnings, padded
from tests.models import causal_pairs, llama, llama_flops
from tests.versions import COMPILED_FLOPS, assert_only_compiled_flops_may_lack, needs

# A batch is 4 rows through two 8 x 8 matrices. The first passes no gradient to its input.
PASS = 2 * 4 * 8 * 8
FLOPS = 5 * PASS


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net()

    def forward(self, x):
        return self.layers(x)


def data(batches):
    return [torch.randn(4, 8) for _ in range(batches)]


class Loop:
    def __init__(self, model=None, optimizer=torch.optim.SGD):
        self.model = net() if model is None else model
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3)
        self.log = Rows()

    def monitor(self, **options):
        defaults = {"log": self.log.log_metrics, "peak_flops": PEAK, "verbose": False, "log_every_n_steps": 2}
        return Monitor(self.model, self.optimizer, **{**defaults, **options})

    def backward(self, batch):
        self.model(batch).mean().backward()

    def step(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.fixture
def loop():
    return Loop()


@contextmanager
def counting(monitor, steps, batches, flops=None, says=None):
    with our_warnings() as messages, monitor:
        yield monitor
    expected = {"batches": steps, "samples": 4 * batches, "flops": flops or FLOPS * batches}
    assert monitor.summary.totals == expected
    assert [says in message for message in messages] == ([True] if says else []), messages


def test_a_batch_fetched_before_a_break_does_not_count(loop):
    with counting(loop.monitor(), steps=5, batches=5) as monitor:
        for index, batch in enumerate(monitor.track(data(9))):
            if index == 5:
                break
            loop.step(batch)
    assert loop.log.steps("seen/samples") == [2, 4, 5]


def test_a_loop_that_calls_next_and_breaks_after_a_step(loop):
    with counting(loop.monitor(), steps=4, batches=12) as monitor:
        batches = monitor.track(itertools.cycle(data(5)))
        for _ in range(4):
            for _ in range(3):
                loop.backward(next(batches))
            loop.optimizer.step()


def test_an_exception_keeps_the_steps_before_it(loop, capsys):
    with pytest.raises(ZeroDivisionError), loop.monitor(log_dir="run", verbose=True) as monitor:
        for index, batch in enumerate(monitor.track(data(9))):
            loop.backward(batch)
            _ = 1 / (index - 5)
            loop.optimizer.step()
    assert RunSummary.load("run").totals == {"batches": 5, "samples": 20, "flops": 5 * FLOPS}
    assert len(capsys.readouterr().out.splitlines()) == 1  # the traceback is what matters


@pytest.mark.parametrize("accumulate", [1, 3])
def test_fetching_the_next_batch_between_forward_and_backward(loop, accumulate, time):
    with counting(loop.monitor(), steps=6, batches=6 * accumulate) as monitor:
        batches = monitor.track(time.spend(1) or batch for batch in data(30))
        batch = next(batches)
        for _ in range(6):
            for _ in range(accumulate):
                loss = loop.model(batch).mean()
                time.spend(3)
                batch = next(batches)
                (loss / accumulate).backward()
            loop.optimizer.step()
            loop.model.eval()
            with torch.no_grad():
                loop.model(batch)
            time.spend(100)
            loop.model.train()
    assert loop.log["seen/samples"] == [8 * accumulate, 16 * accumulate, 24 * accumulate]
    assert loop.log["time/step_sec"][-1] == 4 * accumulate
    assert loop.log["time/data_wait_fraction"][-1] == 0.25


def test_fetching_all_batches_of_a_step_first(loop):
    with counting(loop.monitor(), steps=6, batches=18) as monitor:
        batches = iter(monitor.track(data(18)))
        while several := list(itertools.islice(batches, 3)):
            for batch in several:
                loop.backward(batch)
            loop.optimizer.step()
    assert monitor.summary.measured_steps >= 2


@pytest.mark.parametrize("style", ["one ahead", "all first"])
def test_tokens_of_uneven_batches_that_are_fetched_ahead(style):
    lengths = [[3 + index * 5 % 11, 4 + index * 3 % 7] for index in range(61)]
    loop = Loop(llama())
    with our_warnings() as messages, loop.monitor() as monitor:
        batches = monitor.track([padded(pair) for pair in lengths])
        ahead = [next(batches)] if style == "one ahead" else []
        for _ in range(20):
            if style == "all first":
                ahead = [next(batches) for _ in range(3)]
            for _ in range(3):
                loss = loop.model(**{key: value.clone() for key, value in ahead.pop(0).items()}).loss
                if style == "one ahead":
                    ahead = [next(batches)]
                loss.backward()
            loop.optimizer.step()
    tokens, widths = sum(map(sum, lengths[:60])), [max(pair) for pair in lengths[:60]]
    assert monitor.summary.totals == {
        "batches": 20,
        "samples": 120,
        "tokens": tokens,
        "padding_tokens": 2 * sum(widths) - tokens,
        "loss_tokens": tokens - 120,
        "flops": pytest.approx(llama_flops(2 * sum(widths), 2 * sum(map(causal_pairs, widths))), rel=0.01),
    }
    assert not messages
    assert monitor.summary.measured_steps >= 10


def test_batches_skipped_after_a_resume_do_not_count(loop):
    with counting(loop.monitor(), steps=6, batches=6) as monitor:
        for index, batch in enumerate(monitor.track(data(2006))):
            if index >= 2000:
                loop.step(batch)


def test_fetched_batches_that_are_joined_all_count(loop):
    with counting(loop.monitor(), steps=10, batches=30) as monitor:
        batches = monitor.track(data(30))
        for _ in range(10):
            loop.step(torch.cat([next(batches) for _ in range(3)]))


def test_tokens_of_joined_batches():
    loop = Loop(llama())
    with our_warnings() as messages, loop.monitor() as monitor:
        batches = monitor.track([padded([8, 3]), padded([5], 8)] * 10)
        for _ in range(10):
            first, second = next(batches), next(batches)
            loop.model(**{key: torch.cat([first[key], second[key]]) for key in first}).loss.backward()
            loop.optimizer.step()
    flops = pytest.approx(llama_flops(240, 30 * causal_pairs(8)), rel=0.01)
    counts = {"samples": 30, "tokens": 160, "padding_tokens": 80, "loss_tokens": 130}
    assert (monitor.summary.totals, messages) == ({"batches": 10, **counts, "flops": flops}, [])


def test_batches_that_are_joined_along_their_rows_get_a_message(loop):
    with our_warnings() as messages, loop.monitor() as monitor:
        batches = monitor.track([torch.randn(4, 4)] * 20)
        for _ in range(10):
            loop.step(torch.cat([next(batches), next(batches)], dim=1))
    assert ["track the joined batches" in message for message in messages] == [True]


def test_two_loaders_in_one_step(loop):
    with counting(loop.monitor(), steps=5, batches=10) as monitor:
        for first, second in zip(monitor.track(data(5)), monitor.track(data(5))):
            loop.step(torch.cat([first, second]))


def test_one_backward_for_the_losses_of_several_batches(loop):
    with counting(loop.monitor(), steps=4, batches=12) as monitor:
        batches = monitor.track(data(12))
        for _ in range(4):
            sum(loop.model(next(batches)).mean() for _ in range(3)).backward()
            loop.optimizer.step()


def test_a_loop_that_calls_only_parts_of_the_model(loop):
    with counting(loop.monitor(), steps=3, batches=6) as monitor:
        for index, batch in enumerate(monitor.track(data(6))):
            loop.model[1](loop.model[0](batch)).mean().backward()
            if index % 2:
                loop.optimizer.step()


def test_two_optimizers_make_one_step():
    generator, critic = nn.Linear(8, 8), nn.Linear(8, 8)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (generator, critic)]
    monitor = Monitor([generator, critic], optimizers, peak_flops=PEAK, verbose=False)
    # The critic's turn: two forward passes and its weights' gradient. The generator's: two and three.
    with counting(monitor, steps=5, batches=5, flops=5 * (3 + 5) * PASS):
        for batch in monitor.track(data(5)):
            critic(generator(batch).detach()).mean().backward()
            optimizers[1].step()
            critic.eval()
            critic(generator(batch)).mean().backward()
            critic.train()
            optimizers[0].step()


def test_a_closure_is_the_models_work(loop):
    with counting(loop.monitor(), steps=4, batches=4) as monitor:
        for batch in monitor.track(data(4)):
            loop.optimizer.step(lambda batch=batch: loop.backward(batch))


@needs(torch.optim, "Muon")
def test_the_optimizers_matmuls_are_not():
    loop = Loop(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)), torch.optim.Muon)
    with counting(loop.monitor(), steps=4, batches=4) as monitor:
        for batch in monitor.track(data(4)):
            loop.step(batch)


@pytest.mark.parametrize("through_fabric", [False, True])
def test_a_step_that_the_scaler_skips_is_a_step(loop, through_fabric):
    scaler, real_steps = torch.amp.GradScaler("cpu"), []
    loop.optimizer.register_step_post_hook(lambda *_: real_steps.append(None))
    if through_fabric:
        fabric = L.Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
        loop.model, loop.optimizer = fabric.setup(loop.model, loop.optimizer)
    with counting(loop.monitor(), steps=6, batches=6) as monitor:
        for index, batch in enumerate(monitor.track(data(6))):
            loss = loop.model(batch).mean() * (torch.inf if index in (2, 3) else 1e-3)
            if through_fabric:
                fabric.backward(loss)
                loop.optimizer.step()
            else:
                scaler.scale(loss).backward()
                scaler.step(loop.optimizer)
                scaler.update()
            loop.optimizer.zero_grad()
    assert len(real_steps) == 4


def test_an_optimizer_that_is_not_torchs(loop):
    class Own:
        def step(self):
            pass

    loop.optimizer = Own()
    with counting(loop.monitor(), steps=4, batches=4) as monitor:
        for batch in monitor.track(data(4)):
            loop.backward(batch)
            loop.optimizer.step()
    assert not vars(loop.optimizer)


@pytest.mark.parametrize("where", ["before the batch", "while accumulating", "after the step"])
def test_a_pause_is_in_no_rate_or_count(loop, time, where):
    def validate_if(here):
        if here == where:
            with monitor.pause("validation"), torch.no_grad():
                for batch in monitor.track(data(2)):
                    loop.model(batch)
                    time.spend(50)

    with counting(loop.monitor(), steps=6, batches=6) as monitor:
        for batch in monitor.track(data(6)):
            validate_if("before the batch")
            loop.backward(batch)
            time.spend(2)
            validate_if("while accumulating")
            loop.optimizer.step()
            validate_if("after the step")
    assert monitor.summary.rates["throughput/samples_per_sec"] == 2
    assert monitor.summary.breakdown["validation"] == pytest.approx(600 / 612)


def test_counts_of_the_step(loop):
    with loop.monitor(units={"windows": None}) as monitor:
        for batch in monitor.track(data(3)):
            loop.step(batch)
            monitor.count(windows=torch.tensor(7), samples=1)
    assert monitor.summary.totals == {"batches": 3, "samples": 3, "windows": 21, "flops": 3 * FLOPS}


def test_totals_and_steps_survive_a_resume(loop, time):
    with loop.monitor() as monitor:
        for index, batch in enumerate(monitor.track(data(5))):
            loop.step(batch)
            if index == 2:
                torch.save(monitor.state_dict(), "state.pt")
    resumed = Loop()
    with counting(resumed.monitor(total_steps=10), steps=7, batches=7) as monitor:
        monitor.load_state_dict(torch.load("state.pt", weights_only=True))
        for batch in monitor.track(data(4)):
            time.spend(3)
            resumed.step(batch)
    assert resumed.log.steps("seen/samples") == [4, 6, 7]
    assert resumed.log["time/remaining_sec"] == [4 * 3]


def test_a_block_for_each_epoch_carries_the_totals_on(loop):
    monitor = loop.monitor()
    for epoch in (1, 2):
        with counting(monitor, steps=3 * epoch, batches=3 * epoch):
            for batch in monitor.track(data(3)):
                loop.step(batch)


@pytest.mark.parametrize("style", ["next", "cycle", "generator"])
def test_benchmark_mode_ends_an_endless_loop(loop, style):
    def cycle(loader):
        while True:
            yield from loader

    with counting(loop.monitor(benchmark_steps=2), steps=4, batches=4) as monitor:
        batches = monitor.track(data(100))
        if style == "cycle":
            batches = cycle(batches)
        elif style == "generator":
            batches = (next(source) for source in itertools.repeat(batches))
        for _ in range(50):
            loop.step(next(batches))
    assert monitor.should_stop


def test_a_stop_iteration_of_the_users_own_is_raised(loop):
    with pytest.raises(StopIteration), loop.monitor() as monitor:
        batches = monitor.track(data(2))
        for _ in range(3):
            loop.step(next(batches))


@pytest.mark.parametrize("what", ["model", "model under Fabric", "step", "optimizer"])
def test_compiled_graphs_are_as_without_us(what):
    def graphs_of(is_measured):
        torch.compiler.reset()
        loop, graphs = Loop(), []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        if what == "model":
            loop.model = torch.compile(loop.model, backend=backend, fullgraph=True)
        elif what == "model under Fabric":
            loop.model = L.Fabric(accelerator="cpu").setup(torch.compile(Tower(), backend=backend))
        elif what == "step":
            loop.step = torch.compile(loop.step, backend=backend)
        else:
            loop.optimizer.step = torch.compile(loop.optimizer.step, backend=backend)
        if is_measured:
            with our_warnings() as messages, loop.monitor() as monitor:
                for batch in monitor.track(data(5)):
                    loop.step(batch)
            flops = 5 * FLOPS if COMPILED_FLOPS else None
            assert monitor.summary.totals == {"batches": 5, "samples": 20, "flops": flops}
            assert_only_compiled_flops_may_lack(messages)
        else:
            for batch in data(5):
                loop.step(batch)
        return graphs

    assert graphs_of(True) == graphs_of(False) != []


def test_a_compiled_optimizer_with_a_closure_is_not_compiled_at_each_step(loop):
    torch.compiler.reset()
    step, frames = torch.compile(loop.optimizer.step, backend="eager"), []

    def closure():
        loop.model(torch.ones(4, 8)).sum().backward()

    with our_warnings(), loop.monitor() as monitor:
        for _ in monitor.track(data(6)):
            step(closure)
            frames.append(torch._dynamo.utils.counters["frames"]["total"])
    assert frames[2] == frames[5]


def test_fabrics_loggers_get_the_rows_and_the_summary(loop):
    fabric = L.Fabric(accelerator="cpu", loggers=CSVLogger("logs", flush_logs_every_n_steps=1))
    loop.model, loop.optimizer = fabric.setup(loop.model, loop.optimizer)
    with loop.monitor(log=fabric.log_dict) as monitor:
        for batch in monitor.track(data(4)):
            loop.step(batch)
    assert RunSummary.load(fabric.logger.log_dir).totals["samples"] == 16
    with open(f"{fabric.logger.log_dir}/metrics.csv") as file:
        assert "seen/samples" in file.readline()


@pytest.mark.parametrize(("save_dir", "files"), [(".", []), ("logs", ["logs/throughput_summary.json"])])
def test_fabrics_loggers_leave_no_file_in_the_working_directory(loop, save_dir, files):
    logger = type("Tracker", (Rows,), {"save_dir": save_dir})()
    with counting(loop.monitor(log=L.Fabric(loggers=logger).log_dict), steps=4, batches=4) as monitor:
        for batch in monitor.track(data(4)):
            loop.step(batch)
    assert [path.as_posix() for path in Path().rglob("*.json")] == files


def test_fabrics_save_is_a_pause_and_takes_the_monitors_state(loop, time):
    class Slow:
        def state_dict(self):
            time.spend(30)
            return {}

        def load_state_dict(self, state):
            pass

    fabric = L.Fabric(accelerator="cpu")
    loop.model, loop.optimizer = fabric.setup(loop.model, loop.optimizer)
    with loop.monitor() as monitor:
        for batch in monitor.track(data(4)):
            time.spend(10)
            loop.step(batch)
            fabric.save("last.pt", {"monitor": monitor, "slow": Slow()})
    assert monitor.summary.breakdown["checkpoint"] == 0.75
    resumed = loop.monitor()
    fabric.load("last.pt", {"monitor": resumed})
    assert resumed.state_dict()["seen"]["samples"] == 16


def test_the_wrong_optimizer_is_noticed_before_memory_fills(loop, monkeypatch):
    monkeypatch.setattr("lightning_throughput.integrations.plain.run._MOST_BATCHES_IN_A_STEP", 4)
    with loop.monitor() as monitor, our_warnings() as messages:
        list(map(Loop(loop.model).step, monitor.track(data(8))))
    assert ["does not step" in message for message in messages] == [True]


def test_a_forked_worker_is_left_alone(loop):
    """It is forked inside the first step, which is observed."""
    backward = torch.autograd._engine_run_backward

    def collate(_):
        return torch._C._len_torch_dispatch_stack(), torch.autograd._engine_run_backward is backward

    with counting(loop.monitor(), steps=1, batches=1) as monitor:
        for batch in monitor.track(data(1)):
            inner = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")
            assert list(inner) == [(0, True)]
            loop.step(batch)


def test_a_tracked_loader_is_still_the_loader(loop):
    loader = torch.utils.data.DataLoader(data(6), 2)
    tracked = loop.monitor().track(loader)
    assert (len(tracked), tracked.dataset) == (3, loader.dataset)


def test_a_failing_logger_costs_one_message(loop):
    with counting(loop.monitor(log=lambda *_: 1 / 0), steps=6, batches=6, says="log= failed") as monitor:
        for batch in monitor.track(data(6)):
            loop.step(batch)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ("no block", "must be inside `with"),
        ("not tracked", "took no batch from monitor.track"),
        ("another optimizer", "does not step"),
        ("a thread", "Track the iterator that the training loop reads"),
    ],
)
def test_a_mistake_gets_its_remedy(loop, mistake, remedy):
    monitor, batches = loop.monitor(), []
    with our_warnings() as messages:
        if mistake == "no block":
            list(map(loop.step, monitor.track(data(3))))
        else:
            with monitor:
                if mistake == "not tracked":
                    list(map(loop.step, data(3)))
                elif mistake == "another optimizer":
                    list(map(Loop(loop.model).step, monitor.track(data(3))))
                else:
                    thread = threading.Thread(target=batches.extend, args=[monitor.track(data(3))])
                    thread.start()
                    thread.join()
                    list(map(loop.step, batches))
    assert [remedy in message for message in messages] == [True], messages
    assert monitor.summary is None


@pytest.mark.parametrize("wrong", [{"model": "net"}, {"optimizer": []}, {"log": "wandb"}, {"mesh": 2}, {"window": 0.5}])
def test_a_wrong_argument_is_refused_at_once(loop, wrong):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        Monitor(**{"model": loop.model, "optimizer": loop.optimizer, **wrong})


def test_fabric_with_the_lightning_callback_names_monitor(loop):
    fabric = L.Fabric(accelerator="cpu", callbacks=[ThroughputMFUCallback()])
    with our_warnings() as messages:
        fabric.setup(loop.model, loop.optimizer)
        fabric.setup(net())
    assert ["lightning_throughput.Monitor" in message for message in messages] == [True]
