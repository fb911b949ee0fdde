"""Models that score a few candidate items, and have no head as wide as the catalogue. Counts are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.counting.test_witness import counts, ints
from tests.helpers import padded

WIDTH = 12


class Recommender(nn.Module):
    def __init__(self, last_layer="linear", hidden=8):
        super().__init__()
        self.items = nn.Embedding(100, hidden, padding_idx=0)
        self.attend = nn.MultiheadAttention(hidden, 2, batch_first=True)
        self.last = nn.Linear(hidden, hidden) if last_layer == "linear" else nn.Conv1d(hidden, hidden, 1)

    def encode(self, vectors):
        hidden = self.attend(vectors, vectors, vectors)[0]
        return self.last(hidden) if isinstance(self.last, nn.Linear) else self.last(hidden.mT).mT

    def forward(self, batch, candidates):
        return torch.einsum("rph,rpch->rpc", self.encode(self.items(batch["x"])), self.items(candidates))


class WorksOutItsCatalogueFirst(Recommender):
    def forward(self, batch, candidates):
        catalogue = self.items(torch.arange(100)).tanh()
        return torch.einsum("rph,rpch->rpc", self.encode(catalogue[batch["x"]]), catalogue[candidates])


def history(scored=(9, 2, 4)):
    """23 items in 36 positions, with a weight beside each."""
    x, y = (padded(lengths, WIDTH, left=True)["input_ids"] for lengths in ([12, 4, 7], list(scored)))
    return {"x": x, "y": y, "weights": (y != 0).float(), "negatives": ints(3, WIDTH, 5)}


def binary(logits, batch):
    is_positive = F.one_hot(torch.zeros_like(batch["y"]), 6).float()
    return (F.binary_cross_entropy_with_logits(logits, is_positive, reduction="none").sum(-1) * batch["weights"]).sum()


def sampled_softmax(logits, batch):
    scored = logits[batch["y"] != 0]
    return F.cross_entropy(scored, torch.zeros(len(scored), dtype=torch.long))


@pytest.mark.parametrize("scored", [(12, 4, 7), (9, 2, 4)], ids=["each item", "some items"])
@pytest.mark.parametrize("loss", [binary, sampled_softmax])
@pytest.mark.parametrize("last_layer", ["linear", "convolution"])
@pytest.mark.parametrize("model", [Recommender, WorksOutItsCatalogueFirst])
def test_candidates_at_each_position(model, last_layer, loss, scored):
    def step(net, batch):
        return loss(net(batch, torch.cat([batch["y"][..., None], batch["negatives"]], -1)), batch)

    assert counts(model(last_layer), step, history(scored)) == (3, 23, 13, sum(scored), None)


USER_VECTORS = {
    "mean": lambda hidden: hidden.mean(1),
    "maximum": lambda hidden: hidden.max(-2).values,
    "last": lambda hidden: hidden[:, -1],
}


@pytest.mark.parametrize("hidden", [8, WIDTH])
@pytest.mark.parametrize("name", USER_VECTORS)
def test_candidates_for_a_whole_row_give_no_loss_tokens(name, hidden):
    def step(net, batch):
        user = USER_VECTORS[name](net.encode(net.items(batch["x"])))
        logits = torch.einsum("rh,rch->rc", user, net.items(batch["candidates"]))
        return F.cross_entropy(logits, torch.zeros(3, dtype=torch.long))

    batch = {"x": history()["x"], "candidates": ints(3, 5)}
    assert counts(Recommender(hidden=hidden), step, batch) == (3, 23, 13, None, None)
