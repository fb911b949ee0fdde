"""Steps that are not observed: other shapes, and costs that change."""

import random

import pytest
import torch
import transformers as T
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from tests import models as M
from tests.flops.test_models import own_loss, resnet, t5, wav2vec2
from tests.flops.test_prices import mlp, through
from tests.helpers import Module, fit, padded, step_flops, tokens
from tests.models import causal_pairs, llama, llama_flops, lm_loss
from tests.reference import reference_flops

RARELY = {"log_every_n_steps": 50}


def test_a_transformer_with_a_new_shape_at_every_step():
    rng = random.Random(0)
    shapes = [(rng.randint(1, 4), rng.randint(4, 48)) for _ in range(120)]
    run = fit(Module(llama(), lm_loss), [padded([width] + [3] * (rows - 1)) for rows, width in shapes])
    expected = [llama_flops(rows * width, rows * causal_pairs(width)) for rows, width in shapes]
    # A rotary table that is a matmul costs the same for any number of rows. No fit is then exact, only within 0.1%.
    table_flops = reference_flops(lambda: llama().model.rotary_emb(torch.zeros(1), torch.arange(4)[None]))
    assert step_flops(run) == pytest.approx(expected, rel=1e-3 if table_flops else M.ROTARY)
    assert run.summary.observed_steps <= (11 if table_flops else 10)


def test_a_window_that_only_the_longer_batches_reach():
    rng = random.Random(1)
    widths = [8, 9, 12, 10, 11, 7] + [rng.randint(4, 64) for _ in range(60)]
    net = T.MistralForCausalLM(T.MistralConfig(**M.DECODER, sliding_window=16))
    run = fit(Module(net, lm_loss), [tokens(2, width) for width in widths])
    expected = [llama_flops(2 * width, 2 * causal_pairs(width, 16)) for width in widths]
    assert step_flops(run) == pytest.approx(expected, rel=M.ROTARY)


def test_a_model_that_drops_the_last_column():
    widths = random.Random(2).choices(range(3, 40), k=40)
    run = fit(
        Module(llama(), lambda net, batch: net(batch["input_ids"][:, :-1]).logits.mean()),
        [tokens(2, w) for w in widths],
    )
    assert step_flops(run) == pytest.approx(
        [llama_flops(2 * (w - 1), 2 * causal_pairs(w - 1)) for w in widths], rel=M.ROTARY
    )


def pairs(rng):
    return {**tokens(2, rng.randint(4, 40)), "labels": torch.ones(2, rng.randint(3, 30), dtype=torch.long)}


def images(rng):
    return {
        "pixel_values": torch.randn(2, 3, rng.randint(33, 120), rng.randint(33, 120)),
        "labels": torch.tensor([0, 1]),
    }


def sounds(rng):
    return {"input_values": torch.randn(2, rng.randint(300, 2000)), "labels": torch.ones(2, 3, dtype=torch.long)}


@pytest.mark.parametrize(
    ("build", "draw", "error"), [(t5, pairs, 0.001), (resnet, images, 0.01), (wav2vec2, sounds, 0.01)]
)
def test_changing_shapes_against_a_count_of_every_step(build, draw, error):
    rng, net = random.Random(3), build()
    batches = [draw(rng) for _ in range(50)]
    expected = sum(reference_flops(lambda batch=batch: own_loss(net, batch).backward()) for batch in batches)
    run = fit(Module(net, own_loss), batches, RARELY)
    assert run.summary.totals["flops"] == pytest.approx(expected, rel=error)
    assert run.summary.observed_steps <= 10


def test_few_steps_are_observed_in_a_long_run():
    rng = random.Random(4)
    shapes = [(rng.randint(1, 64), int(rng.lognormvariate(3, 0.7)) + 1) for _ in range(2000)]
    run = fit(Module(mlp(), lambda net, x: net(x).sum()), [torch.zeros(*shape, 16) for shape in shapes], RARELY)
    assert run.summary.totals["flops"] == sum(rows * width for rows, width in shapes) * 5 * 512
    assert run.summary.observed_steps <= 12


def test_the_first_batch_is_not_reused():
    def step(net, batch):
        return net[0](torch.ones(4, 16)).sum() + net[1](batch["patches"]).sum()

    patches = [0, 4, 12, 0, 12, 4, 8]
    run = fit(Module(mlp(), step), [{**tokens(1, 4), "patches": torch.zeros(n, 16)} for n in patches])
    assert step_flops(run) == [4_096 + 1_024 * n for n in patches]


def test_unfreezing():
    module = Module(mlp().requires_grad_(False), through(4, 16))
    unfreeze = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: module.requires_grad_(True) if index == 5 else None
    )
    assert step_flops(fit(module, [tokens(1, 1)] * 9, others=[unfreeze])) == [8_192] * 5 + [12_288] * 4


def test_work_that_only_the_first_step_does():
    done = []

    def step(net, batch):
        if not done:
            done.append(torch.ones(64, 64) @ torch.ones(64, 64))
        return through(4, 16)(net, batch)

    assert step_flops(fit(Module(mlp(), step), [tokens(1, 1)] * 20)) == [12_288 + 2 * 64**3] + [12_288] * 19


def test_layer_drop():
    rng, ran = random.Random(5), []

    def step(net, batch):
        x = torch.ones(4, 16, requires_grad=True)
        for layer in net:
            if rng.random() > 0.3:
                x = layer(x)
                ran.append(1)
        return x.sum()

    net = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(8))
    run = fit(Module(net, step), [tokens(1, 1)] * 300, RARELY)
    assert run.summary.totals["flops"] == pytest.approx(6_144 * len(ran), rel=0.005)


def test_a_cost_that_drifts_unseen_is_not_averaged():
    def step(net, batch):
        queue = torch.ones(min(module.global_step + 1, 10), 16, requires_grad=True)
        return (queue @ net[0].weight @ net[1].weight).sum()

    module = Module(mlp(), step)
    assert step_flops(fit(module, [tokens(1, 1)] * 100))[20:] == [3_072 * 10] * 80


def test_a_cost_that_no_probe_sees_is_averaged_and_its_spread_stated(time):
    rng = random.Random(6)
    rows = [rng.randint(90, 110) for _ in range(400)]
    left = iter(rows)

    def step(net, batch):
        time.spend(1)
        return (torch.ones(next(left), 16, requires_grad=True) @ net[0].weight @ net[1].weight).sum()

    run = fit(Module(mlp(), step), [tokens(1, 1)] * 400, RARELY)
    assert run.summary.totals["flops"] == pytest.approx(3_072 * sum(rows), rel=0.02)
    assert run.summary.flops_spread == pytest.approx(0.06, abs=0.02)  # 21 equally likely values deviate by 6.06
    assert "stray by" in str(run.summary)
    # Some 33 observed steps put the mean within 2 x 6% / sqrt(33).
    (message,) = run.warnings
    assert "FLOPs and MFU are estimates" in message and "2% off" in message


def test_costs_of_one_shape_that_differ_with_autograd_only_by_chance_are_checked_again():
    """As for rows that a layer packs itself. The first look at each of the two activities is unlike the others."""
    rows = [50, 60] + [100] * 38
    steps = enumerate(rows)

    def step(net, batch):
        number, count = next(steps)
        loss = (torch.ones(count, 16, requires_grad=True) @ net[0].weight @ net[1].weight).sum()
        return loss.tanh() if number % 2 else loss

    run = fit(Module(mlp(), step), [tokens(1, 1)] * 40, RARELY)
    assert run.summary.totals["flops"] > 0.85 * 3_072 * sum(rows)  # the first two alone would give 0.56
    assert run.summary.flops_spread > 0


def test_a_rare_width_that_the_step_chooses_and_no_observed_step_had_stays_in_the_total():
    widths = [32, 24, 24, 32] + [32] * 9 + [16] + [32] * 9 + [16] + [32] * 6
    left = iter(widths)

    def step(net, batch):
        hidden = net[0](torch.ones(4, next(left), 16))
        return net[1](hidden @ hidden.mT @ hidden).sum()

    run = fit(Module(mlp(), step), [{"text": ["a", "b", "c", "d"]}] * len(widths), RARELY)
    by_hand = sum(4 * width * 5 * 512 + 2 * 6 * 4 * width * width * 16 for width in widths)
    assert run.summary.totals["flops"] == pytest.approx(by_hand, rel=0.01) and not run.warnings
