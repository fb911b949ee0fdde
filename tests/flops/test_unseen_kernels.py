"""A matmul that bypasses the dispatcher is priced from its layer's weight, or named. It is never left out silently."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests.flops.observing import linear_function, native_matmul, observe, priced, trained, unseen, weight
from tests.flops.test_hidden_work import mystery
from tests.helpers import Module, fit, step_flops, tokens

PASS = 2 * 6 * 8 * 8  # 6 rows through one layer


class NativeMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x, w)
        return native_matmul(x, w.T)

    @staticmethod
    def backward(context, gradient):
        x, w = context.saved_tensors
        return native_matmul(gradient, w), native_matmul(gradient.T, x) if context.needs_input_grad[1] else None


class Fused(nn.Linear):
    """As Transformer Engine's does, it skips its Function where there are no gradients."""

    def forward(self, x):
        return NativeMatmul.apply(x, self.weight) if torch.is_grad_enabled() else native_matmul(x, self.weight.T)


class Borrowing(nn.Module):
    """It hands the weight of a child to a kernel, which could do anything with it."""

    def __init__(self, *sizes, bias):
        super().__init__()
        self.inner = nn.Linear(*sizes, bias=bias)

    def forward(self, x):
        w = self.inner.weight
        return NativeMatmul.apply(x, w) if torch.is_grad_enabled() else native_matmul(x, w.T)


def layers_of(net):
    return [module for module in net.modules() if isinstance(module, nn.Linear)]


def apart(net):
    return net


def in_one_storage(net):
    """As under ZeRO-2."""
    for layer, part in zip(layers_of(net), torch.zeros(2, 8, 8)):
        layer.weight.data = part
    return net


def as_plain_views(net):
    """As under FSDP1."""
    layers = layers_of(net)
    net.flat = nn.Parameter(torch.zeros(128), layers[0].weight.requires_grad)
    for layer in layers:
        del layer.weight

    def unflatten(*_):
        for layer, part in zip(layers, net.flat.split(64)):
            layer.weight = part.view(8, 8)

    net.register_forward_pre_hook(unflatten)
    return net


def gathered_anew(net):
    """As under ZeRO-3: new storage before each forward and each backward."""

    def gather(module, *_):
        for parameter in module.parameters():
            parameter.data = torch.zeros(64).add_(1).view(8, 8)

    for child in net:
        child.register_forward_pre_hook(gather)
        child.register_full_backward_pre_hook(gather)
    return net


STORAGES = pytest.mark.parametrize("store", [apart, in_one_storage, as_plain_views, gathered_anew])
MODES = pytest.mark.parametrize(("mode", "passes"), [("trained", 3), ("frozen", 2), ("evaluated", 1)])


def run(second_layer, store, mode):
    net = nn.Sequential(nn.Linear(8, 8, bias=False), second_layer(8, 8, bias=False))
    net = store(net.requires_grad_(mode != "frozen"))
    if mode == "evaluated":
        return observe(torch.no_grad()(lambda: net(trained(6, 8))), net)
    return observe(lambda: net(trained(6, 8)).sum().backward(), net)


@STORAGES
@MODES
def test_plain_layers_hide_nothing(store, mode, passes):
    seen = run(nn.Linear, store, mode)
    assert (seen.hidden, seen.model, seen.remarks) == ([], 2 * passes * PASS, {})


@STORAGES
@MODES
def test_a_fused_layer_is_priced_from_its_weight(store, mode, passes):
    seen = run(Fused, store, mode)
    assert (seen.hidden, seen.model) == ([], 2 * passes * PASS)
    assert list(seen.remarks) == ["Fused is priced from its weight and inputs"]


@STORAGES
@MODES
def test_any_other_use_of_a_weight_is_hidden(store, mode, passes):
    (name,) = run(Borrowing, store, mode).hidden
    assert ("Borrowing" if mode == "evaluated" else "NativeMatmul") in name


def test_the_user_is_told_once_of_a_price_from_the_weight():
    run = fit(Module(Fused(8, 8), lambda net, _: net(trained(6, 8)).sum()), [tokens(1, 1)] * 4)
    (message,) = run.warnings
    assert step_flops(run) == [3 * PASS] * 4 and "priced from its weight" in message and "NativeMatmul" in message


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fused_layer_under_checkpointing(reentrant):
    layer = Fused(8, 8)
    seen = priced(lambda: checkpoint(layer, trained(6, 8), use_reentrant=reentrant).sum().backward())
    assert (seen.model, seen.recomputed) == (3 * PASS, PASS)


@pytest.mark.parametrize(("gradients", "passes"), [(True, 3), (False, 1)])
def test_a_layer_around_a_custom_operator(gradients, passes):
    class Layer(nn.Linear):
        def forward(self, x):
            return mystery(x, self.weight)

    with torch.set_grad_enabled(gradients):
        seen = priced(lambda: (out := Layer(8, 8)(trained(6, 8))).requires_grad and out.sum().backward())
    assert seen.model == passes * PASS and "tests::mystery" in str(seen.remarks)


def test_a_quantised_layer_states_its_own_size():
    class Packed(nn.Module):
        in_features, out_features = 8, 24

        def __init__(self):
            super().__init__()
            self.register_buffer("qweight", torch.zeros(2, 24, dtype=torch.int32))

        def forward(self, x):
            return torch.empty(len(x), 24)

    assert priced(lambda: Packed()(torch.zeros(6, 8))).model == 2 * 6 * 8 * 24


def test_a_frozen_teacher_that_multiplies_outside_torch():
    class Teacher(nn.Linear):
        def forward(self, x):
            return torch.from_numpy(x.numpy() @ self.weight.numpy().T)

    assert priced(lambda: Teacher(8, 8).requires_grad_(False)(torch.zeros(6, 8))).model == PASS


def test_a_cast_whose_schema_calls_it_a_view():
    """Under inference_mode, and inside a tensor subclass, `to` arrives whole."""
    layer = nn.Linear(8, 8)
    layer.forward = lambda x: NativeMatmul.apply(x, layer.weight.to(x.dtype))
    with torch.inference_mode():
        assert priced(lambda: layer(torch.zeros(6, 8, dtype=torch.bfloat16))).model == PASS


def test_a_head_tied_to_the_embedding_in_evaluation():
    net = nn.Sequential(nn.Embedding(50, 8), Fused(8, 50))
    net[1].weight = net[0].weight
    with torch.no_grad():
        assert priced(lambda: net(torch.arange(6))).model == 2 * 6 * 400


def test_a_weight_that_was_scaled_first():
    w = weight(8, 8)
    assert observe(lambda: NativeMatmul.apply(trained(6, 8), w / w.abs().max())).hidden == ["NativeMatmul"]


def test_a_weight_inside_a_tensor_subclass():
    w = nn.Parameter(TwoTensor(torch.zeros(8, 8), torch.zeros(8, 8)), requires_grad=False)

    class Local(torch.autograd.Function):
        forward = staticmethod(lambda context, x, w: torch.empty(6, 8))

    assert observe(lambda: Local.apply(torch.zeros(6, 8), w)).hidden == ["Local"]


@pytest.mark.parametrize("owned", [True, False])
def test_a_weight_gradient_alone_goes_unseen(owned):
    linear = linear_function(lambda x, gradient: native_matmul(gradient.T, x))
    layer = nn.Linear(8, 8)
    layer.forward = lambda x: linear(x, layer.weight)
    seen = observe(lambda: (layer if owned else layer.forward)(trained(6, 8)).sum().backward())
    assert (seen.hidden, seen.model) == (([], 3 * PASS) if owned else (["LinearBackward"], 2 * PASS))


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_unknown_attention_in_evaluation(without_gradients):
    class Mixer(torch.autograd.Function):
        forward = staticmethod(lambda context, q, k, v: torch.empty_like(q))

    with without_gradients():
        assert observe(lambda: Mixer.apply(*torch.zeros(3, 1, 16, 2, 8))).hidden == ["Mixer"]


def test_an_unknown_product_of_two_activations():
    class Scores(torch.autograd.Function):
        forward = staticmethod(lambda context, a, b: native_matmul(a, b.mT))

    assert observe(lambda: Scores.apply(trained(3, 5, 8), trained(3, 7, 8))).hidden == ["Scores"]


def test_light_native_kernels_and_idle_weights_hide_nothing():
    class Activation(torch.autograd.Function):
        @staticmethod
        def forward(context, x, gate):
            out = torch.empty_like(x)
            with unseen():
                out.copy_(x * gate)
            return out

        backward = staticmethod(lambda context, gradient: (torch.empty_like(gradient), None))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.spare_head, self.spare = nn.Linear(8, 8), nn.Linear(8, 8), weight(8, 8)

        def forward(self, x):
            start = torch.zeros(6, 8) + torch.tensor([[1.0] * 8] * 6) + torch.empty(6, 8).normal_()
            return self.layer(x + start) + F.relu(x)

    net = Net()
    seen = priced(lambda: Activation.apply(net(trained(6, 8)), torch.ones(6, 8)).sum().backward(), net)
    assert (seen.model, seen.remarks) == (3 * PASS, {})


def test_learned_tokens_that_are_only_joined_to_the_input():
    registers, layer = weight(1, 2, 8), nn.Linear(8, 8)
    seen = priced(lambda: layer(torch.cat([registers.expand(2, -1, -1), trained(2, 1, 8)], 1)).sum().backward())
    assert seen.model == 3 * PASS


def test_a_norm_with_a_square_weight_is_not_taken_for_a_matmul():
    class FusedNorm(torch.autograd.Function):
        forward = staticmethod(lambda context, x, w: torch.empty_like(x))

    norm = nn.LayerNorm((8, 8))
    norm.forward = lambda x: FusedNorm.apply(x, norm.weight)
    assert observe(lambda: norm(torch.zeros(6, 8, 8))).hidden == ["FusedNorm"]


def test_functions_of_the_new_style_and_under_vmap():
    class Product(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x, w: x @ w)
        setup_context = staticmethod(lambda context, inputs, output: context.save_for_backward(*inputs))

        @staticmethod
        def backward(context, gradient):
            x, w = context.saved_tensors
            return gradient @ w.T, x.T @ gradient

    for apply, shape in ((Product.apply, (6, 8)), (torch.vmap(Product.apply, (0, None)), (2, 3, 8))):
        seen = priced(lambda: apply(trained(*shape), weight(8, 8)).sum().backward())  # noqa: B023
        assert (seen.model, seen.recomputed) == (3 * PASS, 0)


def test_a_cuda_graph_that_the_step_replays(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    (name,) = observe(lambda: torch.cuda.CUDAGraph.replay(None)).hidden
    assert "CUDA graph" in name
