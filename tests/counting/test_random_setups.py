"""Text models and batches, drawn at random from the ways in which people write them. The step counts by hand."""

import random
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from tests.helpers import Module, fit

VOCABULARY, CLASSES, WIDTH, ROWS = 100, 6, 8, 5


class Setup(NamedTuple):
    task: str
    body: str
    batch_first: bool
    mask: str | None
    names: tuple[str, str] | None  # of the ids and the targets. None for a tuple
    has_mask_last: bool
    pad_id: int
    has_padding_idx: bool
    has_data_loader: bool

    @property
    def time_axis(self):
        return int(self.batch_first)

    @property
    def ignore_index(self):
        return self.pad_id if self.task == "shifted in the step" else -100


def draw(rng):
    body = rng.choice(["attention", "lstm", "packed lstm", "convolution"])
    return Setup(
        task=rng.choice(["shifted by the loader", "shifted in the step", "tags", "classes"]),
        body=body,
        batch_first=body == "convolution" or rng.random() < 0.6,
        mask="lengths" if body == "packed lstm" else rng.choice([None, "mask", "padding_mask", "lengths"]),
        names=rng.choice([None, None, ("input_ids", "labels"), ("x", "y"), ("text", "target")]),
        has_mask_last=rng.random() < 0.5,
        pad_id=rng.choice([0, 1, VOCABULARY - 1]),
        has_padding_idx=rng.random() < 0.5,
        has_data_loader=rng.random() < 0.6,
    )


class Net(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.embed = nn.Embedding(VOCABULARY, WIDTH, setup.pad_id if setup.has_padding_idx else None)
        if setup.body == "attention":
            self.body = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0, batch_first=setup.batch_first)
        elif setup.body == "convolution":
            self.body = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        else:
            self.body = nn.LSTM(WIDTH, WIDTH, batch_first=setup.batch_first)
        self.out = nn.Linear(WIDTH, VOCABULARY if "shifted" in setup.task else CLASSES)

    def forward(self, ids, lengths):
        setup, hidden = self.setup, self.embed(ids)
        if setup.body == "attention":
            hidden = self.body(hidden)
        elif setup.body == "convolution":
            hidden = self.body(hidden.mT).mT
        elif setup.body == "lstm":
            hidden, _ = self.body(hidden)
        else:
            packed = pack_padded_sequence(hidden, lengths, setup.batch_first, enforce_sorted=False)
            hidden, _ = pad_packed_sequence(self.body(packed)[0], setup.batch_first)
        return self.out(hidden.mean(setup.time_axis) if setup.task == "classes" else hidden)


def fields_of(setup, rows):
    """By their role, in the batch's order."""
    inputs, targets = rows, None
    if setup.task == "shifted by the loader":
        inputs, targets = [row[:-1] for row in rows], pad_sequence([row[1:] for row in rows], setup.batch_first, -100)
    elif setup.task == "tags":
        targets = pad_sequence([row % CLASSES for row in rows], setup.batch_first, -100)
    elif setup.task == "classes":
        targets = torch.randint(CLASSES, (len(rows),))
    ids = pad_sequence(inputs, setup.batch_first, setup.pad_id)
    masks = {
        "mask": (ids != setup.pad_id).long(),
        "padding_mask": ids == setup.pad_id,
        "lengths": torch.tensor([len(row) for row in inputs]),
    }
    fields = {"ids": ids, "mask": masks.get(setup.mask), "targets": targets}
    order = ("ids", "targets", "mask") if setup.has_mask_last else fields
    return {role: fields[role] for role in order if fields[role] is not None}


def train(setup, rows):
    """The run, and what the step counted."""
    roles, counted = list(fields_of(setup, rows[:1])), Counter()

    def collate(rows):
        fields = fields_of(setup, rows)
        if setup.names is None:
            return tuple(fields.values())
        names = {"ids": setup.names[0], "targets": setup.names[1], "mask": setup.mask}
        return {names[role]: value for role, value in fields.items()}

    def step(net, batch):
        fields = dict(zip(roles, batch.values() if setup.names else batch))
        ids, targets = fields["ids"], fields.get("targets")
        if setup.task == "shifted in the step":
            length = ids.shape[setup.time_axis] - 1
            ids, targets = ids.narrow(setup.time_axis, 0, length), ids.narrow(setup.time_axis, 1, length)
        lengths = (ids != setup.pad_id).sum(setup.time_axis)
        counted.update(samples=len(lengths), tokens=int(lengths.sum()))
        logits = net(ids, lengths)
        if setup.task != "classes":
            counted.update(loss_tokens=int((targets != setup.ignore_index).sum()))
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), ignore_index=setup.ignore_index)

    loader = DataLoader(rows, ROWS, collate_fn=collate)
    return fit(Module(Net(setup), step), loader if setup.has_data_loader else list(loader)), counted


@pytest.mark.parametrize("seed", range(60))
def test_counts_are_exact_with_default_arguments(seed):
    rng = random.Random(seed)
    setup = draw(rng)
    run, counted = train(setup, [torch.randint(2, VOCABULARY - 1, (rng.randint(7, 20),)) for _ in range(29)])
    found = {unit: run.summary.totals.get(unit) for unit in ("samples", "tokens", "loss_tokens")}
    assert found == {unit: counted.get(unit) for unit in found}, setup
