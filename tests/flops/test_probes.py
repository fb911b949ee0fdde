"""FLOPs that the batch's shape does not show. Each step tells the test what it ran, and the cost is a closed form."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import models as M
from tests.helpers import Module, fit, flops_of, padded, step_flops, tokens
from tests.models import causal_pairs, llama, llama_flops, lm_loss

WEIGHT = 2 * 16 * 16  # the forward FLOPs of a Linear(16, 16) for one row


def linears(count):
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(count)))


def rows(count):
    return torch.ones(count, 16, requires_grad=True)


def check(time, module, step, batches, log_every=10, **trainer):
    """`step` returns its loss and its FLOPs. Each step takes a second for each of them, so the true MFU is 1."""
    costs = []

    def timed(net, batch):
        loss, flops = step(net, batch)
        costs.append(flops)
        time.spend(flops / 1e9)
        return loss

    module.step = timed
    run = fit(module, batches, {"log_every_n_steps": log_every, **trainer})
    assert run.warnings == []
    assert run.summary.totals["flops"] == pytest.approx(sum(costs), rel=0.01)
    mfus = run.log["throughput/device/mfu"]
    assert len(mfus) > 0.8 * len(run.log["seen/batches"]) and mfus == pytest.approx([1] * len(mfus), rel=0.05)
    assert run.summary.observed_steps <= 16
    return run


@pytest.mark.parametrize(("phase", "accumulate"), [(0, 4), (99, 4), (99, 1)])
def test_sampling_every_hundred_steps(time, phase, accumulate):
    def step(net, batch):
        passes = 50 if module.global_step % 100 == phase else 0
        with torch.no_grad():
            for _ in range(passes):
                net(rows(4))
        return net(rows(4)).sum(), (3 + passes) * 4 * 3 * WEIGHT

    module = Module(linears(3))
    check(time, module, step, [tokens(1, 1)] * 250 * accumulate, accumulate_grad_batches=accumulate)


def test_a_teacher_that_is_switched_on_late(time):
    def step(net, batch):
        loss, flops = net(rows(4)).sum(), 3 * 4 * 2 * WEIGHT
        if module.global_step >= 500:
            with torch.no_grad():
                module.teacher(rows(4))
            flops += 4 * 8 * WEIGHT
        return loss, flops

    module = Module(linears(2))
    module.teacher = linears(8).requires_grad_(False)
    check(time, module, step, [tokens(1, 1)] * 700)


class HeadOnScored(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = linears(2), nn.Linear(16, 256, bias=False)

    def forward(self, x, scored):
        return self.head(self.body(x)[:scored]).sum(), 3 * WEIGHT * (2 * len(x) + 16 * scored)


def test_a_head_on_a_share_of_positions_that_changes(time):
    module, rng = Module(HeadOnScored()), random.Random(0)
    check(
        time,
        module,
        lambda net, batch: net(rows(128), rng.randint(4, 12) + module.global_step // 10),
        [tokens(1, 1)] * 1000,
    )


def test_a_random_head_under_accumulation_leaves_nearly_all_steps_measured(time):
    rng = random.Random(0)
    step = lambda net, batch: net(rows(128), rng.randint(10, 28))  # noqa: E731
    run = check(time, Module(HeadOnScored()), step, [tokens(1, 1)] * 2048, 4, accumulate_grad_batches=64)
    assert run.summary.measured_steps >= 28


def test_completions_that_shorten(time):
    def step(net, batch):
        new = 24 - module.global_step // 3
        options = {"max_new_tokens": new, "min_new_tokens": new, "use_cache": True, "pad_token_id": 0}
        ids = net.generate(batch["input_ids"], attention_mask=torch.ones(2, 8).long(), **options)
        # The prompt and all new tokens but the last go forward once. The head sees only each pass's last position.
        seen = 8 + new - 1
        generation = llama_flops(2 * seen, 2 * causal_pairs(seen)) / 3 - 2 * 2 * 7 * M.WIDTH * M.VOCAB
        return net(ids, labels=ids).loss, generation + llama_flops(2 * (8 + new), 2 * causal_pairs(8 + new))

    module = Module(llama())
    check(time, module, step, [tokens(2, 8)] * 57, log_every=5)


class Pruning(nn.Module):
    """Its first and last layers never change their inputs."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(16, 16, bias=False), linears(6), nn.Linear(16, 16, bias=False)

    def forward(self, x, kept):
        hidden = self.blocks[3:](self.blocks[:3](self.first(x))[:kept])
        return self.last(hidden.mean(0)).sum(), 3 * WEIGHT * (4 * len(x) + 3 * kept + 1)


def test_token_pruning_that_keeps_fewer(time):
    module = Module(Pruning())
    check(time, module, lambda net, batch: net(rows(100), 100 - module.global_step // 12), [tokens(1, 1)] * 1000)


def test_a_survey_finds_a_change_in_the_middle_of_a_model(time):
    module, costs = Module(Pruning()), []

    def step(net, batch):
        loss, flops = net(rows(100), 100 if module.global_step < 600 else 90)
        costs.append(flops)
        return loss

    module.step = step
    run = fit(module, [tokens(1, 1)] * 1000, {"log_every_n_steps": 50})
    assert run.summary.totals["flops"] == pytest.approx(sum(costs), rel=0.001)


class Recycling(nn.Module):
    """As AlphaFold, it runs its trunk a few times without gradients, and then once with them."""

    def __init__(self):
        super().__init__()
        self.first, self.trunk, self.last = linears(1), linears(2), linears(1)

    def forward(self, x, recycles):
        start, hidden = self.first(x), 0
        with torch.no_grad():
            for _ in range(recycles):
                hidden = self.trunk(start + hidden)
        return self.last(self.trunk(start + hidden)).sum(), WEIGHT * len(x) * (3 * 4 + 2 * recycles)


@pytest.mark.parametrize("at_first", [0, 3])
def test_random_work_in_the_middle_that_the_first_steps_do_not_show(time, at_first):
    rng = random.Random(0)
    recycles = iter([at_first] * 3 + [rng.randint(0, 3) for _ in range(197)])
    check(time, Module(Recycling()), lambda net, batch: net(rows(10), next(recycles)), [tokens(1, 1)] * 200)


def test_rows_that_the_step_rounds_up_and_that_are_seldom_short(time):
    def step(net, batch):
        padded_rows = F.pad(batch, (0, 0, 0, -len(batch) % 32)).requires_grad_()
        return net(padded_rows).sum(), 3 * 2 * WEIGHT * len(padded_rows)

    rng = random.Random(0)
    lengths = [rng.randint(33, 64) for _ in range(20)] + [rng.randint(30, 64) for _ in range(480)]
    check(time, Module(linears(2)), step, [torch.ones(length, 16) for length in lengths])


SWITCHES = {"late": lambda step: step >= 70, "early": lambda step: step < 70, "cyclic": lambda step: step % 7 == 6}


@pytest.mark.parametrize("depth", [2, 60])  # so that the branch adds many nodes, or under 2%
@pytest.mark.parametrize("when", SWITCHES)
def test_a_loss_outside_any_layer_that_is_switched_on_and_off_while_shapes_change(time, when, depth):
    def step(net, batch):
        hidden, size = net(batch), len(batch)
        flops = 3 * depth * WEIGHT * size
        if SWITCHES[when](module.global_step):
            hidden, flops = hidden @ hidden.T, flops + 3 * 2 * size * size * 16
        return hidden.sum(), flops

    module, rng = Module(linears(depth)), random.Random(0)
    check(time, module, step, [rows(rng.randint(100, 300)) for _ in range(300)])


def test_chosen_and_rejected_padded_to_one_width(time):
    def step(net, batch):
        width = max(batch[side]["input_ids"].shape[1] for side in batch)
        ids = torch.cat([F.pad(text["input_ids"], (0, width - text["input_ids"].shape[1])) for text in batch.values()])
        return lm_loss(net, {"input_ids": ids}), llama_flops(4 * width, 4 * causal_pairs(width))

    rng = random.Random(1)
    batches = [{side: padded([rng.randint(4, 40), 3]) for side in ("chosen", "rejected")} for _ in range(100)]
    check(time, Module(llama()), step, batches)


def test_pictures_that_the_model_resizes(time):
    class Resizing(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.stage = nn.Conv2d(1, 4, 3, 2, 1, bias=False), nn.Conv2d(4, 8, 3, 2, 1, bias=False)

        def forward(self, picture, side):
            loss = self.stage(self.stem(F.interpolate(picture, side))).sum()
            return loss, 2 * (2 * 36 * (-(-side // 2)) ** 2 + 3 * 288 * (-(-side // 4)) ** 2)

    rng = random.Random(2)
    check(time, Module(Resizing()), lambda net, x: net(x, rng.randint(20, 60)), [torch.zeros(1, 1, 32, 32)] * 200)


def test_a_sparse_adjacency_that_grows(time):
    def graph(edges):
        places = torch.randperm(200 * 200)[:edges]
        indices = torch.stack([places // 200, places % 200])
        return {"x": torch.ones(200, 16), "adjacency": torch.sparse_coo_tensor(indices, torch.ones(edges), (200, 200))}

    def step(net, batch):
        loss = torch.sparse.mm(batch["adjacency"], net(batch["x"])).sum()
        return loss, 2 * 200 * WEIGHT + 2 * 2 * 16 * batch["adjacency"]._nnz()

    check(time, Module(linears(1)), step, [graph(400)] * 2 + [graph(12_000)] * 98)


def fit_unprobed(time, rows_at, batches, **trainer):
    """Step `n` multiplies `rows_at(n)` rows outside any layer, a second each. Returns the run and its true FLOPs."""
    costs = []

    def step(net, batch):
        count = rows_at(module.global_step)
        costs.append(3 * count * WEIGHT)
        time.spend(count)
        return (rows(count) @ net[0].weight).sum()

    module = Module(linears(1), step)
    return fit(module, [tokens(1, 1)] * batches, trainer), sum(costs)


def test_a_lasting_change_of_pace_asks_for_an_observation_where_nothing_is_probed(time):
    run, flops = fit_unprobed(time, lambda step: 4 if step < 600 else 8, 1000, log_every_n_steps=10)
    assert run.log["throughput/flops_per_sec"][-30:] == [3 * WEIGHT] * 30
    assert run.summary.totals["flops"] == flops


@pytest.mark.parametrize(("accumulate", "log_every"), [(1, 50), (4, 7)])
def test_the_steps_before_a_change_of_pace_was_noticed_are_priced_again(time, accumulate, log_every):
    trainer = {"log_every_n_steps": log_every, "accumulate_grad_batches": accumulate}
    run, flops = fit_unprobed(time, lambda step: 12 if step < 150 else 4, 300 * accumulate, **trainer)
    assert run.summary.totals["flops"] == pytest.approx(flops, rel=0.005)


def test_a_change_of_cost_at_an_unknown_step_is_owned_up_to(time):
    def step(net, batch):
        time.spend(1)
        return (rows(4 if module.global_step < 200 else 5) @ net[0].weight).sum()

    module = Module(linears(1), step)
    run = fit(module, [tokens(1, 1)] * 500)
    # It is found at step 426, and may have come at any step since 53: 372 rows of the 2,074 that were counted.
    (message,) = run.warnings
    assert "FLOPs and MFU are estimates" in message and "18% off" in message


def test_a_step_that_nothing_explains_has_no_mfu_and_joins_the_total_later(time):
    def step(net, batch):
        time.spend(1)
        loss = net(rows(4)).sum()
        return loss + module.rare(rows(4)).sum() if module.global_step % 10 == 5 else loss

    module = Module(linears(1), step)
    module.rare = linears(4)
    run = fit(module, [tokens(1, 1)] * 40)
    assert 5 not in run.log.steps("throughput/device/mfu") and 5 in run.log.steps("throughput/samples_per_sec")
    assert 35 in run.log.steps("throughput/device/mfu")
    assert run.summary.totals["flops"] == (40 + 4 * 4) * 4 * 3 * WEIGHT


def test_work_that_is_never_explained_leaves_the_total_absent_with_one_message():
    def step(net, batch):
        return (module.rare if module.global_step == 5 else net)(rows(4)).sum()

    module = Module(linears(1), step)
    module.rare = linears(4)
    run = fit(module, [tokens(1, 1)] * 10)
    (message,) = run.warnings
    assert "flops=" in message and run.summary.totals["flops"] is None and run.summary.rates["throughput/device/mfu"]


def test_ten_steps_get_rates_whatever_their_shapes():
    run = fit(Module(linears(1), lambda net, x: net(x).sum()), [torch.ones(*[1] * n, 16) for n in range(1, 11)])
    assert run.summary.measured_steps >= 1 and run.summary.rates["throughput/samples_per_sec"]


def test_a_rare_head_that_is_never_observed_is_not_taken_for_cheap(time):
    net = nn.ModuleDict({"trunk": linears(1), "usual": linears(1), "rare": nn.Linear(16, 1600, bias=False)})

    def step(net, batch):
        is_observed = torch._C._len_torch_dispatch_stack() > 0
        is_rare = module.global_step in (100, 230) and not is_observed
        return net["rare" if is_rare else "usual"](net["trunk"](rows(4))).sum()

    module = Module(net, step)
    run = fit(module, [tokens(1, 1)] * 1200, {"log_every_n_steps": 50})
    assert run.summary.totals["flops"] is None  # the two steps are 8% of it
    assert "The total of FLOPs is absent: 2 batches" in run.warnings[0]


TEACHER = linears(5)


def ask_the_teacher(batch):
    return TEACHER(batch)


def asking(teacher):
    return lambda batch: teacher(batch)


# What the module holds, and how its step calls the teacher through that.
HIDING_PLACES = {
    "a list": ([TEACHER], lambda held, batch: held[0](batch)),
    "a dict": ({"teacher": TEACHER}, lambda held, batch: held["teacher"](batch)),
    "a helper": (SimpleNamespace(net=TEACHER), lambda held, batch: held.net(batch)),
    "a closure": (asking(TEACHER), lambda held, batch: held(batch)),
    "a global variable": (None, lambda held, batch: ask_the_teacher(batch)),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_late_teacher_that_is_no_child_of_the_module(place):
    def step(net, batch):
        if module.global_step >= 70:
            with torch.no_grad():
                ask(module.held, batch)
        return net(batch).sum()

    module = Module(linears(1), step)
    module.held, ask = HIDING_PLACES[place]
    run = fit(module, [torch.ones(8, 16)] * 100)
    assert (run.summary.totals["flops"], run.warnings) == (8 * WEIGHT * (100 * 2 + 30 * 5), [])
    assert "_compiled_call_impl" not in vars(TEACHER)


def test_a_proxy_among_the_steps_variables_is_not_asked_anything():
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError("used outside its context")

    def step(net, batch):
        return net(batch).sum() if proxy is not None else None

    proxy = Proxy()
    run = fit(Module(linears(1), step), [torch.ones(8, 16)] * 5)
    assert (run.summary.totals["flops"], run.warnings) == (5 * 2 * 8 * WEIGHT, [])


def test_gradients_that_are_only_logged_now_and_then(time):
    def step(net, batch):
        loss, backward = net(batch).sum(), 5 * 8 * WEIGHT  # the first of three layers passes no gradient on
        if module.global_step % 10 != 9:
            return loss, 3 * 8 * WEIGHT + backward
        torch.autograd.grad(loss, list(net.parameters()), retain_graph=True)
        return loss, 3 * 8 * WEIGHT + 2 * backward

    module = Module(linears(3))
    check(time, module, step, [torch.ones(8, 16)] * 200)


class ByHand(Module):
    def __init__(self, net, step):
        super().__init__(net, step)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.step(self.net, batch)
        self.optimizers().step()


def test_a_backward_pass_that_reaches_only_some_weights():
    def step(net, batch):
        weights = net.parameters() if module.global_step % 3 == 0 else net[-1].parameters()
        module.manual_backward(net(batch).sum(), inputs=list(weights))

    module = ByHand(linears(3), step)
    run = fit(module, [torch.ones(8, 16)] * 90)
    assert (run.summary.totals["flops"], run.warnings) == (8 * WEIGHT * (30 * (3 + 5) + 60 * (3 + 1)), [])


def test_a_second_backward_pass_that_lightning_is_not_told_of():
    def step(net, batch):
        loss = net(batch).sum()
        for _ in range(2 if module.global_step % 10 == 9 else 1):
            loss.backward(retain_graph=True)

    module = ByHand(linears(3), step)
    run = fit(module, [torch.ones(8, 16)] * 100)
    assert (run.summary.totals["flops"], run.warnings) == (8 * WEIGHT * (100 * 3 + 110 * 5), [])


def test_a_loss_that_is_computed_and_then_left_out_of_backward(time):
    def step(net, batch):
        first, second = net[0](batch).sum(), net[1](batch).sum()
        both = first + second
        return (both, 4 * 8 * WEIGHT) if module.global_step % 3 else (first, 3 * 8 * WEIGHT)

    class Plain(Module):
        def training_step(self, batch, index):
            return self.step(self.net, batch)

    module = Plain(nn.ModuleList([linears(1), linears(1)]))
    check(time, module, step, [torch.ones(8, 16)] * 150)


def test_a_gradient_penalty_now_and_then_is_exact_and_needs_no_message(time):
    def step(net, batch):
        inputs = batch.clone().requires_grad_()
        loss, flops = net(inputs).sum(), 3 * len(batch) * WEIGHT
        if module.global_step % 16 == 15:
            # One more pass to the inputs, and its own backward to the weight alone.
            loss = loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].pow(2).sum()
            flops += 2 * len(batch) * WEIGHT
        return loss, flops

    module = Module(linears(1))
    check(time, module, step, [torch.ones(8, 16)] * 149 + [torch.ones(5, 16)])


def test_gradients_for_each_sample_are_no_recomputation():
    def step(net, batch):
        weights = {name: weight.detach() for name, weight in net.named_parameters()}
        gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(net, weights, row[None]).sum())
        torch.func.vmap(gradient, (None, 0))(weights, batch)

    flops = flops_of(linears(2), step, torch.ones(8, 16))
    assert flops.model == flops.hardware == 5 * 8 * WEIGHT  # the first layer's input gets no gradient


@pytest.mark.parametrize("is_detached", [lambda step: step < 100, lambda step: step >= 100, lambda step: step % 5 < 4])
def test_an_encoder_that_is_detached_in_some_steps(time, is_detached):
    def step(net, batch):
        hidden = net["encoder"](rows(4))
        if is_detached(module.global_step):
            return net["head"](hidden.detach()).sum(), (3 + 2) * 4 * WEIGHT
        return net["head"](hidden).sum(), 3 * (3 + 1) * 4 * WEIGHT

    module = Module(nn.ModuleDict({"encoder": linears(3), "head": linears(1)}))
    check(time, module, step, [tokens(1, 1)] * 300)


def test_a_large_matmul_outside_any_layer_that_adds_one_node_to_many(time):
    def step(net, batch):
        hidden, flops = net(rows(4)), 3 * 60 * 4 * WEIGHT
        if module.global_step >= 100:
            hidden, flops = hidden @ torch.ones(16, 1600), flops + 2 * 100 * 4 * WEIGHT
        return hidden.sum(), flops

    module = Module(linears(60))
    check(time, module, step, [tokens(1, 1)] * 300)


def test_a_frozen_block_in_the_middle_that_begins_to_be_skipped(time):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.teacher, self.last = linears(1), linears(6).requires_grad_(False), linears(1)

        def forward(self, x, asks_teacher):
            return self.last(self.first(x) + (self.teacher(x.detach()) if asks_teacher else 0))

    def step(net, batch):
        asks_teacher = module.global_step < 70 or module.global_step % 2
        return net(batch, asks_teacher).sum(), 4 * WEIGHT * (6 + 6 * asks_teacher)

    module = Module(Net())
    check(time, module, step, [rows(4)] * 200)


class Growing(Module):
    """Its one weight is replaced by a larger one."""

    def __init__(self):
        super().__init__(linears(1), lambda net, batch: net(batch).sum())

    def grow(self):
        self.net[0].weight = nn.Parameter(torch.ones(160, 16))


def test_a_weight_that_is_replaced_between_epochs(time):
    class BetweenEpochs(Growing):
        def on_train_epoch_end(self):
            self.grow()

    run = fit(BetweenEpochs(), [rows(4)] * 70, {"max_epochs": 2})
    assert (run.summary.totals["flops"], run.warnings) == (70 * 3 * 4 * WEIGHT * (1 + 10), [])


def test_a_weight_that_is_replaced_within_an_epoch_is_found_by_the_next_survey(time):
    class WithinAnEpoch(Growing):
        def on_train_batch_start(self, batch, index):
            if index == 70:
                self.grow()

    run = fit(WithinAnEpoch(), [rows(4)] * 150)
    assert step_flops(run)[121:] == [3 * 4 * WEIGHT * 10] * 29
    (message,) = run.warnings
    assert "are estimates" in message
