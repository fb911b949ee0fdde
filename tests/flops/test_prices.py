"""Small operators and models, each against its closed form."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.helpers import Module, fit, flops_of, packed, step_flops, tokens
from tests.versions import needs, needs_compiled_flops

Q, K = torch.arange(16)[:, None], torch.arange(16)
PAIR = 192  # 2 heads of size 8, forward and backward


def needing_grad(*shape):
    return torch.randn(shape, requires_grad=True)


def attend(heads=2, kv_heads=2, rows=1, queries=16, **options):
    q, k, v = needing_grad(rows, heads, queries, 8), *(needing_grad(rows, kv_heads, 16, 8) for _ in "kv")
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=heads != kv_heads, **options).sum()


def attention_flops(**options):
    return flops_of(None, lambda net, batch: attend(**options), tokens(1, 16))


MASKS = {
    "causal": (Q >= K, 26_112),
    "padded on the right": ((Q >= K) & (K < 10), 26_112),
    "padded on the left": ((Q >= K) & (K >= 6), 26_112),
    "padding that sees itself": ((Q >= K) & (K >= 6) | (Q == K), 26_112),
    "padding that sees everything": ((Q >= K) & (K >= 6) | (Q < 6), 26_112),
    "padding in the middle": ((Q >= K) & ((K < 4) | (K > 7)), 26_112),
    "window": ((Q >= K) & (Q - K < 4), 11_136),
    "window and padding": ((Q >= K) & (Q - K < 4) & (K >= 6), 11_136),
    "window on both sides": ((Q - K).abs() <= 2, (16 + 2 * 15 + 2 * 14) * PAIR),
    "keys padded": ((K < 10).expand(16, 16).clone(), 49_152),
    "keys and queries padded": ((K < 10) & (Q < 10), 49_152),
    "prefix": ((Q >= K) | (K < 4), (136 + 6) * PAIR),
}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_tells_the_pattern(name, additive):
    mask, expected = MASKS[name]
    flops = attention_flops(attn_mask=torch.where(mask, 0, torch.finfo().min) if additive else mask)
    assert (flops.model, flops.palm) == (expected, 49_152)


def test_the_causal_flag():
    flops = attention_flops(is_causal=True)
    assert (flops.model, flops.palm, flops.hardware) == (26_112, 49_152, 26_112)


def test_grouped_queries():
    assert attention_flops(heads=4).model == 98_304


def test_causal_grouped_queries_count_as_they_run():
    """For the CPU, older torch has no fused kernel that takes them, and writes out the full square."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attend(heads=4, is_causal=True)
    is_written_out = any(event.name.endswith("attention_math") for event in profile.events())
    flops = attention_flops(heads=4, is_causal=True)
    assert (flops.model, flops.palm) == (2 * PAIR * (256 if is_written_out else 136), 2 * PAIR * 256)


def test_a_mask_for_each_head():
    assert attention_flops(attn_mask=torch.stack([Q >= K, Q >= 0 * K])[None]).model == (136 + 256) * PAIR / 2


def test_written_out_attention_counts_as_it_runs():
    with sdpa_kernel(SDPBackend.MATH):
        assert attention_flops(is_causal=True).model == 49_152


def test_a_tensor_subclass_can_be_built_in_an_observed_step():
    flops = flops_of(None, lambda net, batch: attend(queries=4, attn_mask=causal_lower_right(4, 16)), tokens(1, 16))
    assert flops.model == (13 + 14 + 15 + 16) * PAIR


def within_documents(document):
    return (document[:, None, :, None] == document[:, None, None, :]) & (Q >= K)


def by_positions(net, batch):
    return attend(attn_mask=within_documents((batch["position_ids"] == 0).cumsum(1)), rows=len(batch["input_ids"]))


def test_documents_are_priced_from_each_batch():
    run = fit(Module(step=by_positions), [packed(row) for row in ([16], [16], [16], [4, 12], [8, 8], [15, 1], [16])])
    assert step_flops(run) == [26_112] * 3 + [16_896, 13_824, 121 * PAIR, 26_112]
    assert run.summary.observed_steps == 3


def test_no_discount_if_attention_crosses_documents():
    assert flops_of(None, lambda net, batch: attend(is_causal=True), packed([4, 12])).model == 26_112


@pytest.mark.parametrize("separator_ends_document", [True, False])
def test_documents_that_only_a_separator_token_marks(separator_ends_document):
    def step(net, batch):
        marks = (batch["input_ids"] == 0).long()
        return attend(attn_mask=within_documents(marks.cumsum(1) - marks * separator_ends_document))

    def split(length):
        separators = [length - 1, 15] if separator_ends_document else [0, length]
        return {"input_ids": tokens(1, 16)["input_ids"].index_fill(1, torch.tensor(separators), 0)}

    run = fit(Module(step=step), [split(4), split(4), split(8), split(4)])
    assert step_flops(run) == [16_896, 16_896, 13_824, 16_896]


@pytest.mark.parametrize("seed", range(3))
def test_random_windows_and_documents_match_the_count_of_the_mask(seed):
    rng = random.Random(seed)
    band = (rng.randint(2, 4) > Q - K) & (rng.choice([1, 3]) > K - Q)

    def mask(batch):
        document = (batch["position_ids"] == 0).cumsum(1)
        return (document[:, None, :, None] == document[:, None, None, :]) & band

    def row():
        cuts = [0, *sorted(rng.sample(range(1, 16), 2)), 16]
        return [b - a for a, b in zip(cuts, cuts[1:])]  # noqa: RUF007

    batches = [packed(row(), row()) for _ in range(10)]
    run = fit(Module(step=lambda net, batch: attend(attn_mask=mask(batch), rows=2)), batches)
    assert step_flops(run) == [int(mask(batch).sum()) * PAIR for batch in batches]


@needs_compiled_flops  # it compiles for itself
def test_flex_attention():
    window = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 4), None, None, 16, 16, device="cpu")

    def step(net, batch):
        with torch.no_grad():  # the CPU has no backward for it
            flex_attention(*(torch.randn(1, 2, 16, 8) for _ in "qkv"), block_mask=window)

    flops = flops_of(None, step, tokens(1, 16))
    assert (flops.model, flops.palm) == (11_136 / 3, 49_152 / 3)


def test_jagged_attention():
    def step(net, batch):
        x = torch.nested.nested_tensor_from_jagged(needing_grad(16, 2, 8), torch.tensor([0, 4, 16])).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).values().sum()

    flops = flops_of(None, step, tokens(1, 16))
    assert flops.model == flops.hardware == (4**2 + 12**2) * PAIR


def mlp():
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))


def through(*shape, grad=True):
    def step(net, batch):
        out = net(torch.randn(shape, requires_grad=grad))
        return (out[0] if isinstance(out, tuple) else out).sum()

    return step


@pytest.mark.parametrize(
    ("net", "step", "expected"),
    [
        (mlp(), through(4, 16), 12_288),
        (mlp().requires_grad_(False), through(4, 16), 8_192),
        (mlp(), through(4, 16, grad=False), 10_240),
        (nn.LazyLinear(16), through(4, 16), 6_144),
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), through(1, 8, 8, 8), 27_648),
        (nn.Conv1d(4, 6, 3, stride=2), through(2, 4, 9, grad=False), 2 * 2 * (4 * 6 * 3) * (2 * 4)),
        (nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), through(1, 4, 5, 5), 6 * (4 * 3 * 4) * 25),
        (nn.Conv3d(2, 3, 3), through(1, 2, 4, 5, 6), 6 * (2 * 3 * 27) * (2 * 3 * 4)),
        (nn.LSTM(4, 8, 2), through(5, 3, 4), 6 * 32 * (4 + 8 + 8 + 8) * 15),
        (nn.LSTM(4, 8, bidirectional=True), through(5, 3, 4, grad=False), 2 * 32 * (4 * 4 + 6 * 8) * 15),
        # Run step by step, a GRU sends no gradient to its first, empty state.
        (nn.GRU(4, 8), through(5, 3, 4), 6 * 24 * (4 + 8) * 15 - 2 * 24 * 8 * 3),
        (nn.Bilinear(4, 5, 6), lambda net, _: net(needing_grad(2, 4), needing_grad(2, 5)).sum(), 4 * 2 * 2 * 120),
        (mlp(), lambda net, _: (net[0].weight @ torch.ones(16)).sum(), 2 * 256),
        (mlp(), lambda net, _: torch.sparse.mm(torch.eye(16).to_sparse(), net[0].weight).sum(), 2 * 2 * 16 * 16),
    ],
)
def test_layers(net, step, expected):
    flops = flops_of(net, step, tokens(1, 1))
    assert flops.model == flops.palm == flops.hardware == expected


def complex_needing_grad(*shape):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=True)


@pytest.mark.parametrize("without_grad", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda: complex_needing_grad(3, 4) @ complex_needing_grad(4, 5), 8 * 3 * 4 * 5),
        (lambda: F.linear(complex_needing_grad(3, 4), complex_needing_grad(5, 4)), 8 * 3 * 4 * 5),
        (lambda: torch.fft.fft(complex_needing_grad(3, 64)), 3 * 5 * 64 * 6),
        (lambda: torch.fft.rfft2(needing_grad(3, 8, 16)), 3 * 2.5 * 128 * 7),
        (lambda: torch.fft.irfft(complex_needing_grad(3, 33)), 3 * 2.5 * 64 * 6),
    ],
)
def test_complex_numbers_and_fourier_transforms(work, expected, without_grad):
    def step(net, batch):
        with without_grad():
            work()

    assert flops_of(None, step, tokens(1, 1)).model == expected


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_cost_nothing(tied):
    net = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False))
    if tied:
        net[1].weight = net[0].weight
    assert flops_of(net, lambda net, batch: net(batch["input_ids"]).sum(), tokens(2, 4)).model == 76_800


@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=needs(torch, "_grouped_mm"))])
def test_only_routed_experts_count(grouped):
    def step(net, batch):
        x = needing_grad(32, 16)
        gates, chosen = (x @ net["router"]).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort()
        x, sizes = x[order // 2], experts.bincount(minlength=8)
        if grouped:
            y = torch._grouped_mm(x, net["experts"], sizes.cumsum(0).int())
        else:
            y = torch.cat([part @ weight for part, weight in zip(x.split(sizes.tolist()), net["experts"])])
        return (y * gates.flatten()[order, None]).square().mean()

    net = nn.ParameterDict({"router": torch.randn(16, 8), "experts": torch.randn(8, 16, 16)})
    assert flops_of(net, step, tokens(1, 32)).model == 98_304 + 24_576


def saving_matmuls():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    ("options", "recomputed"),
    [
        ({"use_reentrant": True}, 4_096),
        ({"use_reentrant": False}, 4_096),
        ({"use_reentrant": False, "context_fn": saving_matmuls}, 0),
    ],
)
def test_recomputation_shows_in_hfu_alone(options, recomputed):
    def step(net, batch):
        return checkpoint(lambda x: net(x).sin(), needing_grad(4, 16), **options).sum()

    flops = flops_of(mlp(), step, tokens(1, 1))
    assert (flops.model, flops.hardware) == (12_288, 12_288 + recomputed)


def test_a_gradient_penalty_is_not_recomputation():
    def step(net, batch):
        x = needing_grad(4, 16)
        (gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return gradient.square().sum()

    # Two matmuls forward, two for the gradient, and three back through those two.
    flops = flops_of(mlp(), step, tokens(1, 1))
    assert flops.model == flops.hardware == 7 * 2_048


@pytest.mark.parametrize("without_grad", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("teacher", "shape", "expected"),
    [
        (mlp(), (2, 2, 16), 4_096),
        (
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
            (1, 16, 16),
            2 * 16 * (4 * 256 + 2 * 512) + 256 * PAIR / 3,
        ),
        (nn.Conv2d(8, 8, 3, padding="same"), (1, 8, 8, 8), 2 * 576 * 64),
        (nn.LSTM(4, 8), (5, 3, 4), 2 * 32 * 12 * 15),
    ],
)
def test_frozen_teachers(teacher, shape, expected, without_grad):
    def step(net, batch):
        with without_grad():
            net.eval()(torch.randn(shape))

    assert flops_of(teacher, step, tokens(1, 1)).model == expected


@needs_compiled_flops  # it compiles for itself
def test_the_branch_of_a_cond_that_runs():
    def step(net, batch):
        with torch.no_grad():
            torch.cond(torch.tensor(True), lambda x: net(x), lambda x: x * 2, (torch.randn(4, 16),))

    assert flops_of(mlp(), step, tokens(1, 1)).model == 4_096


@needs(torch.optim, "Muon")
def test_the_matmuls_of_an_optimizer_do_not_count():
    module = Module(mlp(), through(4, 16), lambda module: torch.optim.Muon(module.net.parameters()))
    assert step_flops(fit(module, [tokens(1, 1)] * 3)) == [12_288] * 3


@needs(torch.optim, "Muon")
def test_nor_do_they_when_the_step_calls_a_bare_optimizer():
    class Manual(Module):
        def training_step(self, batch):
            self.step(self.net, batch).backward()
            self.optimizers(use_pl_optimizer=False).step()

    module = Manual(mlp(), through(4, 16), lambda module: torch.optim.Muon(module.net.parameters()))
    module.automatic_optimization = False
    assert step_flops(fit(module, [tokens(1, 1)] * 3)) == [12_288] * 3


def test_every_call_of_the_closure_counts():
    calls = []

    def step(net, batch):
        calls.append(1)
        return net(needing_grad(4, 16)).square().sum()

    run = fit(
        Module(mlp(), step, lambda module: torch.optim.LBFGS(module.parameters(), max_iter=3)), [tokens(1, 1)] * 2
    )
    assert len(calls) > 2 and sum(step_flops(run)) == 12_288 * len(calls)


@pytest.mark.skipif(
    not torch.ops.aten._scaled_mm.default.has_kernel_for_dispatch_key(torch.DispatchKey.CPU),
    reason="this torch has no FP8 matmul for the CPU",
)
def test_fp8_counts_against_its_own_peak(time):
    def step(net, batch):
        x, one = torch.ones(16, 16), torch.tensor(1.0)
        x @ x
        torch._scaled_mm(x.to(torch.float8_e4m3fn), x.to(torch.float8_e4m3fn).T, one, one, out_dtype=torch.float32)
        time.spend(8_192 / 247.35e12)

    run = fit(Module(step=step), [tokens(1, 1)] * 3, peak_flops=989.4e12)
    assert run.log["throughput/device/mfu"] == [pytest.approx(0.375)]
