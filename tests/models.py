"""Tiny transformers models, and their FLOPs worked out by hand."""

import transformers as T

WIDTH, INNER, HEADS, KV_HEADS, HEAD, LAYERS, VOCAB = 32, 64, 4, 2, 8, 2, 100
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCAB,
}
DECODER = {**SIZES, "num_key_value_heads": KV_HEADS, "head_dim": HEAD, "use_cache": False}

PROJECTIONS = 2 * WIDTH * WIDTH + 2 * WIDTH * KV_HEADS * HEAD  # q and o, k and v
MLP = 3 * WIDTH * INNER
PAIR = 3 * 2 * (HEAD + HEAD) * HEADS * LAYERS  # forward and backward
# The rotary table is an outer product in some releases of transformers and a matmul in others: 2 * 4 FLOPs a position.
ROTARY = 2e-4


def llama(**changes):
    return T.LlamaForCausalLM(T.LlamaConfig(**{**DECODER, **changes}))


def causal_pairs(length, window=None):
    return sum(min(position + 1, window or length) for position in range(length))


def llama_flops(positions, pairs, mlp=MLP):
    return 6 * (LAYERS * (PROJECTIONS + mlp) + WIDTH * VOCAB) * positions + PAIR * pairs


def lm_loss(net, batch):
    return net(**{"labels": batch["input_ids"], **batch}).loss
