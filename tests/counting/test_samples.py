"""Whatever a collator makes of its examples, and whichever sizes coincide, an epoch's samples are the data set's."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from tests.helpers import Module, fit


def samples(loader, step=lambda net, batch: net(torch.ones(11, 8))[0].sum(), net=None):
    run = fit(Module(net or nn.Linear(8, 8), step), loader)
    assert run.warnings == []
    return run.summary.totals["samples"]


def columns(examples):
    return tuple(zip(*examples))


def chat(number):
    return [{"role": "user", "content": "hello"}] * (2 + number % 2)


EXAMPLES = {
    "a pair of texts": (lambda number: ("question", "answer"), [default_collate, list, columns]),
    "two texts and a score": (lambda number: ("one", "other", 0.5), [list]),
    "negatives before their query": (lambda number: {"negatives": ["no"] * 7, "query": "what"}, [default_collate]),
    "a conversation": (lambda number: {"messages": chat(number)}, [list]),
    "lists of ids": (lambda number: [5] * (7 + number), [list]),
    "a waveform and its words": (lambda number: (torch.ones(50 + number), "words"), [list, columns]),
    "a series and its class": (lambda number: {"x": torch.ones(7, 6), "y": torch.tensor(1)}, [list]),
}


@pytest.mark.parametrize("batch_size", [1, 2, 4, 6])
@pytest.mark.parametrize("name", EXAMPLES)
def test_raw_examples_with_a_short_last_batch(name, batch_size):
    example, collators = EXAMPLES[name]
    for collate in collators:
        assert samples(DataLoader(list(map(example, range(14))), batch_size, collate_fn=collate)) == 14


def test_one_conversation_a_batch_from_torchs_own_collator():
    assert samples(DataLoader(list(map(chat, range(5))), batch_size=1)) == 5


def test_fewer_texts_than_the_batch_size():
    assert samples(DataLoader([{"question": "what", "answer": "that"}] * 3, batch_size=8)) == 3


SQUARE = {
    "as many features": (lambda rows: (torch.ones(rows, 8), torch.ones(rows).long()), lambda batch: batch[0][None]),
    "as many time steps, time first": (lambda rows: {"x": torch.ones(8, rows, 8)}, lambda batch: batch["x"]),
    "as many views": (lambda rows: [torch.ones(rows, 8)] * 8, torch.stack),
    "a shared grid in front": (lambda rows: (torch.ones(8), torch.ones(rows, 5, 8)), lambda batch: batch[1]),
}


@pytest.mark.parametrize("name", SQUARE)
def test_another_axis_that_has_the_loaders_size(name):
    collate, model_input = SQUARE[name]
    loader = DataLoader(range(29), 8, collate_fn=lambda examples: collate(len(examples)))
    assert samples(loader, lambda net, batch: net(model_input(batch))[0].sum(), nn.GRU(8, 8)) == 29


def by_sizes(collate):
    """As under a sampler that fills each batch up to so many tokens."""
    indices = [range(size) for size in (6, 9, 2, 7, 1, 3)]
    return DataLoader(range(9), batch_sampler=indices, collate_fn=lambda examples: collate(len(examples)))


def test_lists_of_changing_length():
    assert samples(by_sizes(lambda rows: [(torch.ones(7 + row, 8), 1) for row in range(rows)])) == 28


def test_items_that_each_hold_a_scalar_label():
    loader = by_sizes(lambda rows: [{"x": torch.ones(7, 8), "y": torch.tensor(1)}] * rows)
    assert samples(loader, lambda net, batch: sum(net(item["x"]).sum() for item in batch)) == 28


def test_labels_in_front_of_a_sequence_that_has_time_first():
    loader = by_sizes(lambda rows: (torch.ones(rows).long(), torch.ones(11, rows, 8)))
    assert samples(loader, lambda net, batch: net(batch[1])[0].sum(), nn.GRU(8, 8)) == 28


def test_several_passages_in_front_of_each_query():
    def collate(rows):
        return {"passage_input_ids": torch.ones(3 * rows, 9).long(), "query_input_ids": torch.ones(rows, 5).long()}

    def step(net, batch):
        return net(batch["query_input_ids"]).sum() + net(batch["passage_input_ids"]).sum()

    assert samples(by_sizes(collate), step, nn.Embedding(10, 8)) == 28


class Buffers(nn.Module):
    """A batch that Lightning moves to the device by its `to`."""

    def __init__(self, ids, more=None):
        super().__init__()
        self.register_buffer("ids", ids)
        self.more = more


@pytest.mark.parametrize("nested", [False, True])
def test_a_batch_that_is_a_module(nested):
    def collate(examples):
        inner = Buffers(torch.stack(examples))
        return Buffers(None, inner) if nested else inner

    assert samples(DataLoader(list(torch.ones(10, 7)), 4, collate_fn=collate)) == 10


def test_a_model_inside_a_batch_is_passed_over():
    assert samples([{"teacher": nn.BatchNorm1d(5), "x": torch.ones(3, 5)}] * 4) == 12


def test_pairs_that_a_collator_stacks_are_one_sample_each():
    loader = DataLoader(range(11), 4, collate_fn=lambda pairs: {"input_ids": torch.ones(2 * len(pairs), 9).long()})
    assert samples(loader) == 11


@pytest.mark.parametrize("second", [5, 12])
def test_rows_that_were_twice_the_loaders_batch_by_chance(second):
    """Only the first batch is taken for pairs."""
    rows = iter([8, second, 6, 4])
    loader = DataLoader(range(16), 4, collate_fn=lambda _: {"input_ids": torch.ones(next(rows), 9).long()})
    assert samples(loader) == 4 + second + 6 + 4
