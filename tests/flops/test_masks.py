"""Reading a mask: against a count of the whole mask, in few operators, and in bounded memory."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_throughput.flops.trace import tiles
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.flops.trace.work import FULL

LONG = 2**17


class Operators(TorchDispatchMode):
    """Counts the operators that would launch a kernel or a copy, and notes the largest result."""

    count = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.count += 1
            self.largest = max(self.largest, out.nbytes)
        return out


@settings(max_examples=60, deadline=None, database=None)
@given(
    queries=st.sampled_from([1, 7, 128, 129, 300, 384]),
    keys=st.sampled_from([1, 7, 128, 200, 300, 384]),
    left=st.integers(0, 400),
    right=st.integers(-50, 400),
    holes=st.integers(0, 3),
    causal=st.booleans(),
    additive=st.booleans(),
)
def test_tiles_show_what_the_whole_mask_does(queries, keys, left, right, holes, causal, additive):
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    mask = np.stack([(-left <= ahead) & (ahead <= right), ahead < keys])
    random = np.random.default_rng(left)
    mask[:, random.integers(queries, size=holes), random.integers(keys, size=holes)] ^= True
    tensor = torch.from_numpy(mask.copy())
    scan = tiles.scan(tiles.dense_tiles(tensor.float().log() if additive else tensor), causal)
    mask = mask & (ahead <= 0) if causal else mask
    sees_any, square = mask.any(2), min(queries, keys)
    assert (scan.seen == mask.sum(2)).all() and (scan.viewers == mask.sum(1)).all()
    assert (scan.first == mask.argmax(2))[sees_any].all()
    assert (scan.last == keys - 1 - mask[..., ::-1].argmax(2))[sees_any].all()
    assert (scan.sees_self[:, :square] == mask.diagonal(axis1=1, axis2=2)).all()


def head(rows, length):
    return torch.empty(rows, 1, length, 1, device="meta")  # 4 FLOPs a pair


def price_dense(mask):
    q = head(len(mask), mask.shape[-1])
    with Operators() as operators:
        (work,) = Observer().attention.dense(q, q, q, mask, FULL, passes=1)
    return work.flops / 4, operators


def price_flex(block_mask, length):
    observer, q = Observer(), head(1, length)
    with Operators() as operators:
        observer.operator(torch.ops.higher_order.flex_attention, (q, q, q, None, block_mask.as_tuple()), {}, None)
    assert not observer.hidden()
    return observer.works[0].flops / 4, operators


def test_a_padded_batch_takes_a_few_operators():
    position = torch.arange(2000)
    mask = (position[:, None] >= position) & (position < torch.tensor([2000, 1500, 700, 90]).view(4, 1, 1, 1))
    pairs, operators = price_dense(mask.to(torch.bfloat16).log())
    assert pairs == 4 * 2000 * 2001 / 2 and operators.count <= 12


def test_a_mask_that_layers_share_is_counted_once_and_again_if_one_pair_changes():
    def scan(mask):
        return tiles.scan(tiles.dense_tiles(mask), known=known)

    known, causal = {}, torch.ones(1, 300, 300).tril().bool()
    first = scan(causal)
    assert scan(causal.clone()) is first and first.seen.sum() == 300 * 301 / 2
    causal[0, 299, 298] = False
    assert scan(causal).seen.sum() == 300 * 301 / 2 - 1


def test_a_dense_mask_with_as_many_tiles_as_128k_tokens_have(monkeypatch):
    """Each row is the one before it, moved by one, so that the mask itself takes no memory. It is a triangle."""
    length = LONG // 8
    monkeypatch.setattr(tiles, "_SIDE", 16)
    mask = (torch.arange(2 * length) < length).as_strided((1, 1, length, length), (0, 0, 1, 1))
    pairs, operators = price_dense(mask)
    assert pairs == length * (length + 1) / 2
    assert operators.count <= 12 and operators.largest <= 2**21


def test_a_block_mask_of_128k_tokens():
    blocks = torch.arange(LONG // 128, dtype=torch.int32)
    order = blocks.expand(1, 1, len(blocks), -1)
    back = (blocks[:, None] - torch.tensor([0, 32], dtype=torch.int32)).clamp(min=0)  # the window's two edges
    edges = torch.cat([back, order[0, 0, :, 2:]], 1)[None, None]
    between = ((blocks[:, None] - 31).clamp(min=0) + blocks)[None, None]
    block_mask = BlockMask.from_kv_blocks(
        (1 + (blocks >= 32).int())[None, None],
        edges,
        blocks.clamp(max=31)[None, None],
        between.clamp(max=len(blocks) - 1),
        mask_mod=lambda b, h, q, k: (q >= k) & (q - k < 4096),
    )
    pairs, operators = price_flex(block_mask, LONG)
    assert pairs == 4096 * 4097 / 2 + (LONG - 4096) * 4096
    assert operators.count <= 36 and operators.largest <= 2**27


def test_blocks_that_a_block_mask_leaves_out_do_not_count():
    on_the_diagonal = torch.arange(4, dtype=torch.int32).view(1, 1, 4, 1).expand(1, 1, 4, 4)
    block_mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 4, dtype=torch.int32), on_the_diagonal)
    assert price_flex(block_mask, 512)[0] == 4 * 128 * 128


def test_a_list_of_blocks_that_is_shorter_than_the_row():
    only_the_first = torch.zeros(1, 1, 4, 1, dtype=torch.int32)
    block_mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 4, dtype=torch.int32), only_the_first)
    assert price_flex(block_mask, 512)[0] == 512 * 512  # the keys that no query sees are taken for padding


@pytest.mark.parametrize("length", [100, 300])
def test_a_block_mask_whose_last_block_is_cut_short(length):
    document = (torch.arange(length) >= 70).long()
    block_mask = create_block_mask(lambda b, h, q, k: document[q] == document[k], None, None, length, length, "cpu")
    assert price_flex(block_mask, length)[0] == 70**2 + (length - 70) ** 2
