"""Models written from scratch, on batches whose names say little. Each count is worked out by hand."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lightning_throughput import ThroughputMFUCallback
from tests.counting.test_witness import counts, cross_entropy, ints, log_probs
from tests.helpers import PEAK, Batches, Module, make_trainer, our_warnings


def rows(*lengths):
    return pad_sequence([ints(length) for length in lengths], batch_first=True)


class Recurrent(nn.Module):
    def __init__(self, outputs=8, embedding=None):
        super().__init__()
        self.words = embedding or nn.Embedding(100, 8, padding_idx=0)
        self.rnn, self.out = nn.GRU(8, 8, batch_first=True), nn.Linear(8, outputs)

    def forward(self, ids):
        return self.read(self.words(ids))

    def read(self, embedded):
        return self.out(self.rnn(embedded)[0])


@pytest.mark.parametrize("names", [None, ("premise", "hypothesis")])
def test_a_second_text_is_no_labels(names):
    def step(net, batch):
        first, second = batch.values() if names else batch
        return F.cosine_similarity(net(first)[:, -1], net(second)[:, -1]).sum()

    texts = rows(12, 5, 3), rows(4, 12, 9)
    assert counts(Recurrent(), step, dict(zip(names, texts)) if names else texts) == (3, 45, 27, None, None)


def test_a_mask_or_classes_beside_unnamed_ids_are_no_labels():
    def step(net, batch):
        return (net(batch[0])[..., 0] * batch[1]).sum()

    ids = rows(12, 5, 3)
    assert counts(Recurrent(), step, (ids, (ids != 0).long())) == (3, 20, 16, None, None)


def test_tags_that_no_graph_shows_are_known_by_their_ignored_positions():
    def step(net, batch):
        return (net(batch[0])[..., 0] - batch[1]).square().sum()

    ids = rows(12, 5, 3)
    assert counts(Recurrent(), step, (ids, (ids % 5).masked_fill(ids == 0, -100))) == (3, 20, 16, 20, None)


def test_unnamed_labels_of_a_loss_that_shows_neither_head_nor_targets():
    def step(net, batch):
        logits = net.rnn(net.words(batch[0]))[0] @ net.words.weight.T
        return (logits * F.one_hot(batch[1], 100)).sum()

    batch = {"text": ints(3, 12), "next": ints(3, 12)}
    assert counts(Recurrent(), lambda net, batch: step(net, list(batch.values())), batch) == (3, 36, 0, 36, None)


def test_a_side_tasks_ignored_label_is_not_the_texts():
    def step(net, batch):
        hidden = net.rnn(net.words(batch["input_ids"]))[0]
        fused = (hidden @ net.words.weight.T * F.one_hot(batch["labels"].clamp(min=0), 100)).sum()
        return fused + F.cross_entropy(net.out(hidden[:, 0]), torch.tensor([1, 2, -1]), ignore_index=-1)

    ids = rows(12, 5, 3)
    batch = {"input_ids": ids, "labels": (ids - 1).masked_fill(ids == 0, -100)}
    assert counts(Recurrent(), step, batch)[3] == 20


@pytest.mark.parametrize("other_ids", [torch.tensor([1]), ints(3), ints(3, 1), torch.arange(100)])
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_embedding_that_also_looks_up_what_are_no_tokens(other_ids, comes_first):
    def step(net, batch):
        before = net.words(other_ids).sum() if comes_first else 0
        loss = cross_entropy(net(batch[0]), batch[1])
        return loss + before + (0 if comes_first else net.words(other_ids).sum())

    assert counts(Recurrent(100), step, (ints(3, 12), ints(3, 12))) == (3, 36, 0, 36, None)


LOOKUPS = {
    "an index": lambda weight, ids: weight[ids],
    "an index and a slice": lambda weight, ids: weight[ids, :],
    "a function": lambda weight, ids: F.embedding(ids, weight),
    "after dropout of words": lambda weight, ids: F.embedding(ids, weight * (torch.rand(100, 1) > 0.1)),
    "twice": lambda weight, ids: weight[ids] + weight[ids],
}


class OwnEmbedding(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.weight, self.look_up = nn.Parameter(torch.randn(100, 8)), look_up

    def forward(self, ids):
        return self.look_up(self.weight, ids)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_embedding_of_ones_own(lookup):
    def step(net, batch):
        ids = batch["tokens"][:, :9]
        return -log_probs(net(ids)[:, :-1], ids[:, 1:]).mean()

    net = Recurrent(100, OwnEmbedding(LOOKUPS[lookup]))
    assert counts(net, step, {"tokens": ints(3, 16)}) == (3, 27, 0, 24, None)


def test_a_model_that_looks_its_ids_up_itself_is_read_by_its_arguments():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = nn.Parameter(torch.randn(100, 8)), nn.Linear(8, 3)

        def forward(self, input_ids, attention_mask):
            return self.out(self.table[input_ids]).sum()

    def step(net, batch):
        return net(batch["input_ids"][:, :6], torch.arange(6) < torch.tensor([[6], [2]]))

    assert counts(Net(), step, {"input_ids": ints(2, 16)}) == (2, 8, 4, None, None)


def test_experts_that_are_picked_by_index_are_no_embedding():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(4, 100))

        def forward(self, hidden, chosen):
            return hidden + self.bias[chosen].sum(2)

    def step(net, batch):
        return net["experts"](net["model"](batch["input_ids"]), ints(2, 9, 2) % 4)[:, 0].sum()

    net = nn.ModuleDict({"model": Recurrent(100), "experts": Experts()})
    assert counts(net, step, {"input_ids": ints(2, 9)})[:3] == (2, 18, 0)


def test_several_codebooks_at_one_position_are_one_token():
    def step(net, batch):
        return cross_entropy(net.read(net.words(batch[:, :-1]).sum(2)), batch[:, 1:, 0])

    assert counts(Recurrent(100), step, ints(3, 13, 4)) == (3, 36, 0, 36, None)


def test_one_row_that_is_no_batch():
    def step(net, ids):
        return F.cross_entropy(net(ids[:-1]), ids[1:])

    assert counts(Recurrent(100), step, ints(13)) == (1, 12, 0, 12, None)


def test_the_same_rows_backwards_count_once():
    def step(net, batch):
        return sum(net(ids)[:, -1].sum() for ids in (batch["input_ids"], batch["input_ids"].flip(1)))

    assert counts(Recurrent(), step, {"input_ids": ints(3, 12)}) == (3, 36, 0, None, None)


def test_a_copy_of_the_ids_for_a_reference_counts_once():
    def step(net, batch):
        return sum(net(ids)[:, -1].sum() for ids in (batch["input_ids"].clone(), batch["input_ids"]))

    assert counts(Recurrent(), step, {"input_ids": ints(3, 12)}) == (3, 36, 0, None, None)


def test_an_answers_start_among_as_many_positions_as_there_are_words_is_no_loss_token():
    def step(net, batch):
        return F.cross_entropy(net(batch["input_ids"])[..., 0], batch["start_positions"])

    batch = {"input_ids": ints(3, 98), "start_positions": torch.tensor([4, 5, 6])}
    assert counts(Recurrent(2), step, batch) == (3, 294, 0, None, None)


def test_a_decoder_with_a_short_name():
    def step(net, batch):
        source, target = batch
        state = net["enc"](net["words"](source))[1]
        logits = net["out"](net["dec"](net["words"](target[:, :-1]), state)[0])
        return cross_entropy(logits, target[:, 1:], ignore_index=0)

    sides = {name: nn.GRU(8, 8, batch_first=True) for name in ("enc", "dec")}
    net = nn.ModuleDict({"words": nn.Embedding(100, 8, padding_idx=0), "out": nn.Linear(8, 100), **sides})
    assert counts(net, step, (rows(12, 5, 3), rows(7, 4, 2))) == (3, 20, 16, 10, None)


@pytest.mark.parametrize("numbers", [torch.rand(3, 8), torch.rand(3, 1), torch.rand(3, 36, 8)])
def test_a_text_beside_numbers(numbers):
    def step(net, batch):
        return net(batch[0])[:, -1].sum() * batch[1].sum()

    assert counts(Recurrent(), step, (rows(12, 5, 3), numbers)) == (3, 20, 16, None, None)


def test_categories_of_a_time_series_are_no_tokens():
    def step(net, batch):
        return net.read(net.words(batch[0]) + batch[1]).sum()

    assert counts(Recurrent(), step, (ints(3, 12), torch.rand(3, 12, 8))) == (3, None, None, None, None)


def test_a_small_alphabet_that_the_loss_picks_from_is_tokens_even_beside_numbers():
    def step(net, batch):
        return cross_entropy(net.read(net.words(batch[0]) + batch[1]), batch[0])

    net = Recurrent(21, nn.Embedding(21, 8))
    assert counts(net, step, (ints(3, 12) % 21, torch.rand(3, 12, 8))) == (3, 36, 0, 36, None)


def test_a_step_that_puts_time_first_itself():
    def step(net, batch):
        return net(batch[0].transpose(0, 1))[0].sum()

    assert counts(nn.GRU(6, 3), step, (torch.rand(4, 20, 6), torch.rand(4, 20, 5)))[0] == 4


def evaluated(net, step, batch, **options):
    """Tokens and loss tokens of one batch, and the messages."""
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK, verbose=False), **options)
    with our_warnings() as messages:
        trainer.validate(Module(net, step), Batches([batch] * 5), verbose=False)
    totals = [trainer.logger[f"validate/seen/{name}"] for name in ("tokens", "loss_tokens")]
    return *(total[-1] / 5 if total else None for total in totals), messages


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("outputs", [100, 5])
def test_evaluation_takes_the_ignored_label_from_the_loss(outputs, inference_mode):
    def step(net, batch):
        return cross_entropy(net(batch[0]), batch[1], ignore_index=0)

    ids, net = rows(12, 5, 3), Recurrent(outputs, nn.Embedding(100, 8))
    assert evaluated(net, step, (ids, (ids % 4 + 1) * (ids != 0)), inference_mode=inference_mode) == (20, 20, [])


def test_evaluation_checks_labels_against_the_loss():
    def every_token(net, batch):
        is_real = batch["attention_mask"].bool()
        return F.cross_entropy(net(batch["input_ids"])[is_real], batch["labels"][is_real])

    def all_but_a_few(net, batch):
        return cross_entropy(net(batch["input_ids"])[:, 2:], batch["labels"][:, 2:])

    ids = rows(12, 5, 3)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids % 5}
    assert evaluated(Recurrent(5), every_token, batch) == (20, 20, [])
    tokens, loss_tokens, (message,) = evaluated(Recurrent(5), all_but_a_few, batch)
    assert (tokens, loss_tokens) == (20, None) and "Loss tokens are not counted" in message


MASKINGS = {
    "a product": lambda losses, kept: (losses * kept).sum(),
    "a product with floats": lambda losses, kept: (kept.float() * losses).sum(),
    "an index": lambda losses, kept: losses[kept].mean(),
    "a fill": lambda losses, kept: losses.masked_fill(~kept, 0).sum(),
}


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("name", MASKINGS)
def test_evaluation_follows_the_mask_of_a_loss_that_is_not_reduced(name, inference_mode):
    def step(net, batch, kept="attention_mask"):
        losses = cross_entropy(net(batch["input_ids"]), batch["labels"], reduction="none").view(3, 12)
        return MASKINGS[name](losses, batch[kept].bool())

    ids, net = rows(12, 5, 3), Recurrent(100)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ints(3, 12), "answer": ids > 50}
    assert evaluated(net, step, batch, inference_mode=inference_mode) == (20, 20, [])
    _, loss_tokens, (message,) = evaluated(net, partial(step, kept="answer"), batch, inference_mode=inference_mode)
    assert loss_tokens is None and "Loss tokens are not counted" in message


def test_evaluation_counts_a_second_text_of_the_batch():
    def step(net, batch):
        return sum(net(ids).sum() for ids in batch)

    assert evaluated(Recurrent(), step, (rows(12, 5, 3), rows(4, 12, 9))) == (45, None, [])


def test_distances_between_the_frames_of_a_sound_are_no_tokens():
    def step(net, sound):
        frames = net["frames"](sound)[:, None]
        distances = (torch.arange(20)[:, None] - torch.arange(20)).clamp(-4, 4) + 4
        return F.scaled_dot_product_attention(frames, frames, frames, net["table"](distances)[..., 0]).sum()

    net = nn.ModuleDict({"frames": nn.Linear(8, 8), "table": nn.Embedding(9, 1)})
    net.config = {"vocab_size": 32}  # of its transcripts
    assert counts(net, step, torch.randn(3, 20, 8)) == (3, None, None, None, None)


def test_evaluation_of_a_model_that_pads_some_batches_further():
    class PadsToEven(Recurrent):
        def forward(self, input_ids, labels):
            logits = super().forward(F.pad(input_ids, (0, input_ids.shape[1] % 2)))
            return cross_entropy(logits[:, : labels.shape[1]], labels)

    batches = [{"input_ids": (ids := rows(width, 5)), "labels": ids.masked_fill(ids == 0, -100)} for width in (12, 9)]
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK, verbose=False))
    module = Module(PadsToEven(100), lambda net, batch: net(**batch))
    trainer.validate(module, Batches(batches[:1] * 2 + batches * 20), verbose=False)
    assert trainer.logger["validate/seen/loss_tokens"][-1] == 22 * 17 + 20 * 14
