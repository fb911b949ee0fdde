"""Tiny language models, and their FLOPs worked out by hand."""

import torch
import torch.nn.functional as F
import transformers as T
from torch import nn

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


def mixtral(experts=4):
    return T.MixtralForCausalLM(T.MixtralConfig(**DECODER, num_local_experts=experts, num_experts_per_tok=2))


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["down_proj"]))


def checkpointed(reentrant=False):
    net = llama()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return net


def masks_documents():
    """Whether transformers reads the documents of a row from `position_ids`."""
    try:
        from transformers import masking_utils
    except ImportError:
        return False
    return hasattr(masking_utils, "find_packed_sequence_indices")


def causal_pairs(length, window=None):
    return sum(min(position + 1, window or length) for position in range(length))


def llama_flops(positions, pairs, mlp=MLP, layers=LAYERS):
    return 6 * (layers * (PROJECTIONS + mlp) + WIDTH * VOCAB) * positions + PAIR // LAYERS * layers * pairs


def lora_flops(positions, pairs):
    """Backward stops at the first layer's adapter, which passes no gradient to its input."""
    frozen, adapter = LAYERS * (PROJECTIONS + MLP) + WIDTH * VOCAB, 4 * (INNER + WIDTH)
    reached = PROJECTIONS + MLP + WIDTH * VOCAB
    return (2 * frozen + 2 * reached + 6 * LAYERS * adapter - 2 * 4 * INNER) * positions + PAIR * pairs * (1 + 3) / 6


def lm_loss(net, batch):
    return net(**{"labels": batch["input_ids"], **batch}).loss


class Tiny(nn.Module):
    """A language model that owes nothing to transformers."""

    def __init__(self):
        super().__init__()
        self.where, self.words = nn.Embedding(64, 16), nn.Embedding(100, 16)
        self.mix, self.out = nn.Linear(16, 16), nn.Linear(16, 100)

    def forward(self, idx):
        x = self.where(torch.arange(idx.shape[1])) + self.words(idx)
        q = self.mix(x)[:, None]
        return self.out(F.scaled_dot_product_attention(q, q, q, is_causal=True)[:, 0])


def next_token_loss(net, batch):
    return F.cross_entropy(net(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def wav2vec2(**changes):
    convolutions = {"conv_dim": (8, 8, 8), "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 3)}
    options = {
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        "layerdrop": 0.0,
        "mask_time_prob": 0.0,
    }
    return T.Wav2Vec2ForCTC(T.Wav2Vec2Config(**SIZES, **convolutions, **{**options, **changes}))


def own_loss(net, batch):
    return net(**batch).loss
