import logging
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_throughput import LengthAwareSampler
from tests.helpers import Module, fit

LOG_NORMAL = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int) + 1


def batches_of(sampler, **options):
    return [
        batch.tolist()
        for batch in DataLoader(range(len(sampler.lengths)), sampler.batch_size, sampler=sampler, **options)
    ]


@pytest.mark.parametrize("ranks", [1, 8])
def test_padding_is_under_two_percent_and_ranks_get_similar_cost(ranks):
    samplers = [LengthAwareSampler(LOG_NORMAL, 16, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    positions = np.array([[LOG_NORMAL[batch].max() * len(batch) for batch in batches_of(s)] for s in samplers])
    assert 1 - LOG_NORMAL.sum() / positions.sum() < 0.02
    assert sum(sampler.stats.padding_tokens for sampler in samplers) == positions.sum() - LOG_NORMAL.sum()
    assert np.median(positions.max(0) / positions.min(0)) < 1.05


@pytest.mark.parametrize("seed", range(60))
def test_every_index_comes_and_ranks_have_equal_numbers_of_batches(seed):
    rng = random.Random(seed)
    count, size, ranks = rng.randint(1, 90), rng.randint(1, 7), rng.randint(1, 4)
    lengths, shuffle = rng.choices(range(30), k=count), rng.random() < 0.7
    samplers = [LengthAwareSampler(lengths, size, shuffle=shuffle, num_replicas=ranks, rank=r) for r in range(ranks)]
    indices = [index for sampler in samplers for index in sampler]
    assert set(indices) == set(range(count)) and len(indices) - count < ranks
    assert len(indices) == sum(map(len, samplers))
    for drop_last in (False, True):
        assert len({len(batches_of(sampler, drop_last=drop_last)) for sampler in samplers}) == 1


def test_the_order_follows_the_seed_and_the_epoch():
    sampler = LengthAwareSampler(LOG_NORMAL, 16, seed=1)
    first, second = batches_of(sampler), batches_of(sampler)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    sampler.set_epoch(0)
    assert batches_of(sampler) == batches_of(sampler) == first != batches_of(LengthAwareSampler(LOG_NORMAL, 16, seed=2))


def test_lightning_moves_it_to_each_new_epoch():
    seen = []
    loader = DataLoader(range(40), 4, sampler=LengthAwareSampler(range(40), 4))
    fit(Module(step=lambda net, batch: seen.extend(batch.tolist())), loader, {"max_epochs": 2})
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40)) and seen[:40] != seen[40:]


def test_stats_and_their_log(caplog):
    sampler = LengthAwareSampler([9, 1, 4, 20, 3], 2, shuffle=False, max_length=10)
    with caplog.at_level(logging.DEBUG, "lightning_throughput"):
        assert list(sampler) == [1, 4, 2, 0, 3]
        list(LengthAwareSampler([1, 2], 1))
    stats = sampler.stats
    assert (stats.padding_per_batch.tolist(), stats.cut_per_batch.tolist()) == ([2, 5, 0], [0, 0, 10])
    assert caplog.messages[1:] == [
        "Batch 1: padding adds 5 tokens, truncation would remove 5, max_length cuts 0",
        "Batch 2: padding adds 0 tokens, truncation would remove 0, max_length cuts 10",
        "Epoch 0: padding adds 7 tokens, truncation would remove 7, max_length cuts 10",
    ]
    stats = LengthAwareSampler([1, 2, 9], 3).stats
    assert (stats.padding_tokens, stats.truncation_tokens, stats.cut_tokens) == (15, 9, 0)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "empty"),
        ([3, -1], {}, r"lengths\[1\] is -1"),
        ([1.5], {}, "integers"),
        (["a"], {}, "integers"),
        ([[1, 2], [3]], {}, "one number for each sample"),
        ([1], {"batch_size": 0}, "batch_size"),
        ([1], {"num_replicas": 2, "rank": 2}, "num_replicas"),
    ],
)
def test_bad_input(lengths, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LengthAwareSampler(lengths, **{"batch_size": 2, **options})
