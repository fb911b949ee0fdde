"""Masks and positions that follow another convention than their names suggest."""

import pytest
import torch

from tests.counting.test_own_models import Recurrent, rows
from tests.counting.test_witness import counts, cross_entropy, ints

IDS = rows(12, 5, 3)
REAL = IDS != 0
CAUSAL = torch.ones(12, 12).tril().bool()
ALLOWED = CAUSAL & REAL[:, None]


class TakesAnything(Recurrent):
    def forward(self, input_ids, **_):
        return super().forward(input_ids)


def samples_and_tokens(ids, others, is_in_batch):
    def step(net, batch):
        return net(batch["input_ids"], **({} if is_in_batch else others)).sum()

    return counts(TakesAnything(), step, {"input_ids": ids, **(others if is_in_batch else {})})[:2]


PADDED = {
    "a padding mask that is true on tokens": {"padding_mask": REAL},
    "an attention mask that is true on padding": {"attention_mask": ~REAL},
    "an additive mask of integers": {"attention_mask": ~REAL * -10000},
    "a square that is true where attention is blocked": {"attn_mask": ~ALLOWED},
    "a square for each head": {"attn_mask": ALLOWED.repeat_interleave(2, 0)},
    "a 2 for global attention": {"attention_mask": REAL.long() + (torch.arange(12) == 0)},
    "the lengths of the answers": {"answer_len": torch.tensor([6, 2, 1])},
    "lengths in characters": {"text_len": torch.tensor([50, 21, 11])},
}
FULL = {
    "a padding mask that is true on tokens": {"pad_mask": torch.ones(3, 12, dtype=torch.bool)},
    "the future is blocked": {"mask": ~CAUSAL.expand(3, 1, 12, 12)},
    "no token sees itself": {"attention_mask": CAUSAL.tril(-1).expand(3, 1, 12, 12)},
    "each sees every other token": {"attention_mask": torch.eye(2).repeat(6, 6).bool().expand(3, 1, 12, 12)},
    "shuffled positions": {"position_ids": torch.tensor([7, 4, 9, 0, 11, 5, 3, 10, 8, 1, 2, 6]).expand(3, 12)},
    "two answers to one prompt": {"position_ids": torch.tensor([*range(8), *range(4, 8)]).expand(3, 12)},
    "a pair of sentences": {"segment_ids": torch.tensor([0] * 5 + [1] * 7).expand(3, 12)},
    "speakers who take turns": {"segment_ids": torch.tensor([1, 1, 2] * 4).expand(3, 12)},
    "one position for a whole span": {"position_ids": torch.tensor([*range(8), 5, 5, 5, 5]).expand(3, 12)},
}


@pytest.mark.parametrize("is_in_batch", [False, True])
@pytest.mark.parametrize("name", PADDED)
def test_padded_rows(name, is_in_batch):
    assert samples_and_tokens(IDS, PADDED[name], is_in_batch) == (3, 20)


@pytest.mark.parametrize("is_in_batch", [False, True])
@pytest.mark.parametrize("name", FULL)
def test_full_rows(name, is_in_batch):
    assert samples_and_tokens(ints(3, 12), FULL[name], is_in_batch) == (3, 36)


@pytest.mark.parametrize("mask", [CAUSAL, ~CAUSAL])
def test_a_causal_mask_with_as_many_rows_as_the_batch(mask):
    assert samples_and_tokens(ints(12, 12), {"attention_mask": mask}, is_in_batch=False) == (12, 144)


def test_rows_that_are_padded_to_a_triangle():
    ids = rows(*range(1, 13))
    assert samples_and_tokens(ids, {"attention_mask": ids != 0}, is_in_batch=True) == (12, 78)


def test_documents_whose_positions_count_from_two():
    positions = torch.tensor([[2, 3, 4, 5, 2, 3, 4, 2, 3]])
    assert samples_and_tokens(ints(1, 9), {"position_ids": positions}, is_in_batch=True) == (3, 9)


# Two rows of 12, with documents of 4, 3 and 2, and of 6 and 5.
DOCUMENT = torch.tensor([[1] * 4 + [2] * 3 + [3] * 2 + [0] * 3, [1] * 6 + [2] * 5 + [0]])
BLOCKS = ((DOCUMENT[:, :, None] == DOCUMENT[:, None]) & CAUSAL)[:, None]
PACKED = {
    "the lengths of each row's documents": {"doc_lens": torch.tensor([[4, 3, 2], [6, 5, 0]])},
    "segments": {"segment_ids": DOCUMENT},
    "the padding is a block too": {"attention_mask": BLOCKS},
    "the same, additive": {"attention_mask": ~BLOCKS * -1e9},
}


def next_token_counts(ids, others):
    def step(net, batch):
        return cross_entropy(net(**batch)[:, :-1], batch["labels"][:, 1:])

    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100), **others}
    return counts(TakesAnything(100), step, batch)[:4]


@pytest.mark.parametrize("name", PACKED)
def test_packed_rows_that_end_in_padding(name):
    assert next_token_counts(ints(2, 12) * (DOCUMENT > 0), PACKED[name]) == (5, 20, 4, 18)


def test_the_lengths_of_one_rows_documents():
    assert next_token_counts(ints(1, 9), {"seq_lens": torch.tensor([4, 3, 2])}) == (3, 9, 0, 8)


def test_a_causal_mask_that_leaves_padding_to_the_labels():
    assert next_token_counts(IDS, {"attention_mask": CAUSAL.expand(3, 1, 12, 12)}) == (3, 20, 16, 17)
