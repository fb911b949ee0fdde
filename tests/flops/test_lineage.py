"""The quick way to follow an operator on activations must leave the same lineage as the full way."""

import pytest
import torch

from lightning_throughput._torch import autograd, dispatch, operators
from lightning_throughput.flops.trace import prices
from lightning_throughput.flops.trace.lineage import Lineage, Role, role_of
from lightning_throughput.flops.trace.observer import Observer
from tests import models as M
from tests.helpers import padded


def known_of(tensor, lineage):
    weights = sorted(weight.shape for weight in lineage.weights.among(tensor))
    return weights, lineage.is_blank(tensor), lineage.needs_no_gradient([tensor])


class BothWays(Observer):
    def __init__(self):
        super().__init__()
        self.quick, self.full = Lineage(), Lineage()
        self.quick_operators, self.differing = 0, []

    def operator(self, op, args, kwargs, out):
        forward, priced = autograd.backward_node() is None, prices.is_priced(op)
        reads, results = operators.tensors_in((args, kwargs)), operators.tensors_in(out)
        self.full.follow(self.full.access_of(op, args, kwargs, out, priced), forward)
        if role_of(op) is Role.LIGHT and not priced and self.quick.follow_activations(reads, results, forward):
            self.quick_operators += 1
        else:
            self.quick.follow(self.quick.access_of(op, args, kwargs, out, priced), forward)
        if any(known_of(tensor, self.quick) != known_of(tensor, self.full) for tensor in reads + results):
            self.differing.append(op)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [M.llama, M.mixtral, M.lora, M.checkpointed])
def test_both_ways_agree_after_every_operator(build, autocast):
    net, observer = build(), BothWays()
    with dispatch.watching(observer):
        with torch.autocast("cpu", enabled=autocast):
            loss = M.lm_loss(net, padded([12, 5]))
        loss.backward()
    assert observer.quick_operators > 100
    assert observer.differing == []
