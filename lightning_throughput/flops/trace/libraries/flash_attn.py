"""flash-attn. Releases 2 and 3 have operators, as do the builds on the Hugging Face hub; 4 has only Functions."""

from lightning_throughput.flops.trace.registry import Call, function, light, operator
from lightning_throughput.flops.trace.work import HiddenWorkError, Passes, Work

light("*flash_attn*", "*combine*", "*scheduler_metadata*")


@operator("*flash_attn*", "*forward", "*backward", "*fwd", "*bwd")
def attention(call: Call) -> list[Work]:
    return call.attention.kernel(call)


@function("flash_attn.cute", "FlashAttnFunc", "FlashAttnVarlenFunc")
def attention_4(call: Call) -> Passes:
    for name in ("mask_mod", "block_sparse_tensors", "gather_kv_indices"):
        if call.argument(name) is not None:
            raise HiddenWorkError(f"flash-attn 4 with {name}")
    return Passes(call.attention.kernel(call, passes=1), call.attention.kernel(call, passes=2))
