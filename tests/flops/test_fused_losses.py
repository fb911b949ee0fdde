"""Losses that are fused with their head, and what of their work is recomputation."""

import pytest
import torch
import torch.nn.functional as F

from tests.flops.observing import priced, trained, weight
from tests.versions import needs_compiled_flops

HEAD = 2 * 12 * 8 * 50  # 12 positions, 8 features, 50 classes


def loss_function(keeps_logits, scales_first):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            logits = x @ w.T
            context.save_for_backward(x, w, logits if keeps_logits else None)
            return logits.logsumexp(1).sum()

        @staticmethod
        def backward(context, gradient):
            x, w, logits = context.saved_tensors
            to_x, to_w = [], 0
            for rows in (slice(0, 6), slice(6, 12)):
                chances = (logits[rows] if keeps_logits else x[rows] @ w.T).softmax(1)
                chances = chances * gradient if scales_first else chances
                to_x.append(chances @ w)
                to_w = to_w + chances.T @ x[rows]
            scale = 1 if scales_first else gradient
            return torch.cat(to_x) * scale, to_w * scale

    return Loss.apply


@pytest.mark.parametrize("scales_first", [True, False])
@pytest.mark.parametrize("keeps_logits", [True, False])
def test_only_logits_that_are_computed_again_are_recomputation(keeps_logits, scales_first):
    loss = loss_function(keeps_logits, scales_first)
    seen = priced(lambda: loss(trained(12, 8), weight(50, 8)).backward())
    assert (seen.model, seen.recomputed) == (3 * HEAD, 0 if keeps_logits else HEAD)


@needs_compiled_flops
def test_gradients_that_are_scaled_last_in_a_compiled_graph():
    torch.compiler.reset()
    loss = loss_function(keeps_logits=True, scales_first=False)
    step = torch.compile(lambda x, w: loss(x, w), fullgraph=True)
    seen = priced(lambda: step(trained(12, 8), weight(50, 8)).backward())
    assert (seen.model, seen.recomputed) == (3 * HEAD, 0)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize(
    ("reduction", "frozen", "compiled", "passes", "again"),
    [
        ("mean", False, False, 3, 0),
        ("mean", True, False, 2, 0),
        ("none", False, False, 3, 1),
        ("sum", False, True, 3, 0),
    ],
)
def test_torchs_chunked_linear_cross_entropy(reduction, frozen, compiled, passes, again):
    options, targets = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4), torch.arange(12)

    def loss(x, w):
        return F.linear_cross_entropy(x, w, targets, reduction=reduction, options=options).sum()

    torch.compiler.reset()
    step = torch.compile(loss) if compiled else loss
    seen = priced(lambda: step(trained(12, 8), weight(50, 8, frozen=frozen)).backward())
    # Where its backward is plain operators, it also sums the loss with two dot products of 12 elements.
    assert (seen.model, seen.recomputed) == (pytest.approx(passes * HEAD, abs=48), again * HEAD)
