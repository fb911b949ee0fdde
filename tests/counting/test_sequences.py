"""The padding of float sequences. Rows of 40, 10, 20 and 10 frames stand in 50, so 120 of 200 frames are padding."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import Module, fit

LENGTHS = torch.tensor([40, 10, 20, 10])
REAL = torch.arange(50) < LENGTHS[:, None]
NOISE = torch.randn(4, 50, 8)  # whose values show no padding
SIGNAL = NOISE * REAL[..., None]
CLASSES = torch.tensor([3, 1, 2, 1])


def whole(batch):
    return batch["x"] if isinstance(batch, dict) else batch[0]


def padding(batch, given_to_the_model=whole, net=None):
    def step(net, batch):
        return net(given_to_the_model(batch))[0].sum()

    run = fit(Module(net or nn.Linear(8, 2), step), [batch] * 5)
    assert run.warnings == []
    fractions = run.log["batch/padding_fraction"]
    assert fractions == fractions[:1] * len(fractions)
    return fractions[0] if fractions else None


CONFIRMED = {
    "unnamed lengths": (SIGNAL, LENGTHS),
    "after class labels": (SIGNAL, CLASSES, LENGTHS),
    "a column": (SIGNAL, LENGTHS[:, None]),
    "a list": (SIGNAL, LENGTHS.tolist()),
    "relative lengths": (SIGNAL, LENGTHS / 50),
    "an unnamed mask": (SIGNAL, REAL),
    "an unnamed mask of the padding": (SIGNAL, ~REAL),
    "an unknown name": {"x": SIGNAL, "supervisions": {"num_frames": LENGTHS}},
    "after other lengths": {"x": SIGNAL, "phone_lens": CLASSES, "mel_lens": LENGTHS},
    "a mask that is true on padding": {"x": SIGNAL, "mask": ~REAL},
    "a padding mask that is false on padding": {"x": SIGNAL, "padding_mask": REAL},
    "a mask with an axis for channels": {"x": SIGNAL, "x_mask": REAL[:, None].float()},
    "after a speaker's vector": {"speaker": torch.randn(4, 16), "x": SIGNAL, "lengths": LENGTHS},
    "on the left": (SIGNAL.flip(1), REAL.flip(1)),
    "with another value": (SIGNAL.masked_fill(~REAL[..., None], -11.5), LENGTHS),
}


@pytest.mark.parametrize("name", CONFIRMED)
def test_the_signals_own_padding_shows_what_marks_it(name):
    assert padding(CONFIRMED[name]) == pytest.approx(0.6)


def test_it_also_shows_which_axis_is_time():
    signal = torch.randn(4, 50, 45) * REAL[..., None]
    assert padding({"x": signal, "lengths": LENGTHS}, net=nn.Linear(45, 2)) == pytest.approx(0.6)


def test_relative_lengths_of_fewer_frames_than_features():
    signal = torch.randn(4, 50, 80) * REAL[..., None]
    assert padding((signal, LENGTHS / 50), net=nn.Linear(80, 2)) == pytest.approx(0.6)


@pytest.mark.parametrize("marker", [LENGTHS, REAL, REAL.T], ids=["lengths", "mask", "time-first mask"])
def test_time_first_where_only_the_loader_shows_it(marker):
    loader = DataLoader(range(20), 4, collate_fn=lambda _: (SIGNAL.transpose(0, 1), marker, CLASSES))
    run = fit(Module(nn.Linear(8, 2), lambda net, batch: net(batch[0]).sum()), loader)
    assert run.log["batch/padding_fraction"][-1] == pytest.approx(0.6)


def test_time_first():
    assert padding((SIGNAL.transpose(0, 1), LENGTHS), net=nn.GRU(8, 2)) == pytest.approx(0.6)


@pytest.mark.parametrize("others", [{"lengths": LENGTHS}, {"attention_mask": REAL.long()}, {"padding_mask": ~REAL}])
def test_plain_names_are_believed_where_the_values_show_nothing(others):
    assert padding({"x": NOISE, **others}) == pytest.approx(0.6)


NO_PADDING = {
    "class labels": (NOISE, CLASSES),
    "class labels of a padded signal": (SIGNAL, CLASSES),
    "frames to be reconstructed": {"x": NOISE, "mask": (torch.arange(50) % 3 == 0).expand(4, 50)},
    "seconds": {"x": NOISE, "length": torch.tensor([2.5, 1.25, 9.0, 4.0])},
    "lists that are no lengths": {"x": SIGNAL, "words": [[1], [1, 2], [], [3]], "files": list("abcd")},
    "a sparse matrix": {"x": SIGNAL, "neighbours": torch.eye(4).to_sparse()},
    "float8": {"x": SIGNAL, "latents": torch.ones(4, 50, 16).to(torch.float8_e4m3fn), "sizes": CLASSES},
    "complex numbers": {"x": SIGNAL, "phases": torch.randn(4, 50, dtype=torch.cfloat)},
}


@pytest.mark.parametrize("name", NO_PADDING)
def test_what_marks_no_padding(name):
    assert padding(NO_PADDING[name]) is None


def test_only_the_padding_that_is_left_after_trimming_counts():
    assert padding({"x": SIGNAL, "lengths": LENGTHS}, lambda batch: batch["x"][:, :40]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "part", [lambda x: x[REAL], lambda x: x[0, :40], lambda x: x[:, :9]], ids=["end to end", "one by one", "cropped"]
)
def test_padding_that_the_model_never_gets(part):
    assert padding({"x": SIGNAL, "lengths": LENGTHS}, lambda batch: part(batch["x"])) is None


@pytest.mark.parametrize("named", [True, False])
def test_a_row_that_was_cropped_may_keep_its_length(named):
    lengths = torch.tensor([73, 10, 20, 10])
    signal = NOISE * (torch.arange(50) < lengths[:, None])[..., None]
    assert padding({"x": signal, "lengths": lengths} if named else (signal, lengths)) == pytest.approx(110 / 200)


def test_lengths_in_another_unit_mark_no_padding():
    assert padding({"x": SIGNAL, "lengths": LENGTHS * 160}) is None


@pytest.mark.parametrize("odd_step", [0, 1, 2])
def test_one_odd_batch_does_not_cost_the_run_its_padding(odd_step):
    batches = [{"x": NOISE, "lengths": LENGTHS}] * 8
    batches[odd_step] = {"x": NOISE, "lengths": torch.tensor([40, -1, 20, 10])}
    run = fit(Module(nn.Linear(8, 2), lambda net, batch: net(batch["x"]).sum()), batches)
    assert run.log["batch/padding_fraction"][-4:] == pytest.approx([0.6] * 4)
