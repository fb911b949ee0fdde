"""Three examples of 4, 2 and 6 points, laid end to end in a batch whose names say nothing."""

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from tests.helpers import Module, fit

SIZES = torch.tensor([4, 2, 6])
INDEX = torch.arange(3).repeat_interleave(SIZES)
POINTS = torch.rand(12, 5)


def samples(batch, **loader_options):
    batches = DataLoader(range(15), collate_fn=lambda _: batch, **loader_options) if loader_options else [batch] * 5
    run = fit(Module(nn.Linear(5, 2), lambda net, batch: net(batch[0]).sum()), batches)
    assert run.warnings == []
    return run.summary.totals["samples"] / 5


def test_a_vector_of_their_sizes():
    assert samples((POINTS, SIZES)) == 3


def test_an_index_and_a_target_for_each():
    assert samples((POINTS, torch.randint(12, (2, 30)), INDEX, torch.rand(3))) == 3


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_sampler": BatchSampler(range(15), 3, False)}])
def test_an_index_in_front_of_coordinates_that_the_loader_bears_out(options):
    assert samples((POINTS, torch.column_stack([INDEX, torch.randint(9, (12, 3))])), **options) == 3


def test_an_index_in_numpy():
    assert samples((POINTS, INDEX.numpy()), batch_size=3) == 3


def test_sorted_class_labels_are_no_index():
    assert samples((POINTS, INDEX)) == 12
