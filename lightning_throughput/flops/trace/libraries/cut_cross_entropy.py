"""cut-cross-entropy, which never stores the logits."""

import math

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function
from lightning_throughput.flops.trace.work import Passes


@function("cut_cross_entropy", "LinearCrossEntropyFunction")
def linear_cross_entropy(call: Call) -> Passes:
    """Only scored positions run. Backward skips blocks whose gradient is too small to matter, but they count."""
    embeddings, classifier, scored = call.named["e"], call.named["c"], call.named["params"].valids
    rows = math.prod(embeddings.shape[:-1]) if scored is None else scored.numel()
    passes = matmuls.chain(embeddings, [classifier], rows)
    return passes._replace(recomputed=passes.forward)
