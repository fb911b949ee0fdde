"""Steps that choose among their rows, cut their clips or edit their masks. Each count is worked out by hand."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.counting.test_witness import counts, ints, log_probs
from tests.helpers import Module, fit, padded
from tests.models import Tiny, llama

KEPT_ROWS = torch.tensor([True, False, True, False])
CHOICES = {
    "a mask": lambda by_row: by_row[KEPT_ROWS],
    "indices": lambda by_row: by_row[torch.tensor([0, 2])],
    "a slice": lambda by_row: by_row[::2],
    "times a mask": lambda by_row: by_row * KEPT_ROWS,
    "where": lambda by_row: torch.where(KEPT_ROWS, by_row, 0),
    "the best": lambda by_row: (by_row + 1e3 * KEPT_ROWS).topk(2).values,
}


def row_scores(net, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return (log_probs(net(ids, mask).logits[:, :-1], ids[:, 1:]) * mask[:, 1:]).sum(1)


@pytest.mark.parametrize("choice", CHOICES)
def test_rows_that_the_loss_leaves_out_have_no_loss_tokens(choice):
    def step(net, batch):
        return -CHOICES[choice](row_scores(net, batch)).mean()

    assert counts(llama(), step, padded([9, 8, 6, 3])) == (4, 26, 10, 8 + 5, None)


def test_rows_with_an_advantage_of_zero_are_scored_all_the_same():
    def step(net, batch):
        return -(row_scores(net, batch) * torch.tensor([1.0, 0, -1, 0])).mean()

    assert counts(llama(), step, padded([9, 8, 6, 3])) == (4, 26, 10, 22, None)


@pytest.mark.parametrize("classes_second", [False, True])
def test_soft_targets_under_a_mask_that_hides_nothing_at_first(classes_second):
    def step(net, batch):
        logits = net(batch["input_ids"]).logits
        targets = torch.rand_like(logits).softmax(-1)
        if classes_second:
            scores = F.cross_entropy(logits.mT, targets.mT, reduction="none")
        else:
            scores = F.kl_div(logits.log_softmax(-1), targets, reduction="none").sum(-1)
        return (scores * (torch.arange(9) < (9 if next(turns) < 10 else 4)).expand(2, 9)).sum()

    turns = itertools.count()
    run = fit(Module(llama(), step), [{"input_ids": ints(2, 9)}] * 30)
    assert (run.summary.totals["loss_tokens"], run.warnings) == (10 * 18 + 20 * 8, [])


def test_an_entropy_bonus_under_a_wider_mask_adds_no_loss_tokens():
    def step(net, batch):
        output = net(**batch)
        entropy = -(output.logits.softmax(-1) * output.logits.log_softmax(-1)).sum(-1)
        return output.loss - 0.01 * (entropy * batch["attention_mask"]).sum()

    assert counts(llama(), step, padded([9, 6], prompt=3)) == (2, 15, 3, 9, None)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_mask_that_the_step_edits_after_the_model_has_had_it(by_name, compiled):
    def step(net, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"].clone()
        logits = (net(ids, attention_mask=mask) if by_name else net(ids, mask)).logits
        mask[:, :3] = 0
        return -(log_probs(logits[:, :-1], ids[:, 1:]) * mask[:, 1:]).sum()

    assert counts(llama(), step, padded([9, 6]), compiled) == (2, 15, 3, 9, None)


@pytest.mark.parametrize("first_step_with_text", [20, 100])
def test_a_text_tower_that_has_not_run_yet_has_no_tokens(first_step_with_text):
    def step(net, batch):
        loss = net["image"](batch["pixel_values"]).sum()
        return loss if module.global_step < first_step_with_text else loss + net["text"](batch["input_ids"]).sum()

    torch.compiler.reset()  # compiled code could have run the embedding unseen
    module = Module(nn.ModuleDict({"image": nn.Conv2d(3, 2, 3), "text": Tiny()}), step)
    totals = fit(module, [{"input_ids": ints(2, 8), "pixel_values": torch.ones(2, 3, 4, 4)}] * 40).summary.totals
    assert (totals["samples"], totals.get("tokens", 0)) == (80, max(40 - first_step_with_text, 0) * 16)


class TwoPathways(nn.Module):
    def __init__(self):
        super().__init__()
        self.slow, self.fast = nn.Conv3d(3, 2, 1), nn.Conv3d(3, 2, 1)

    def forward(self, pathways):
        return self.slow(pathways[0]).sum() + self.fast(pathways[1]).sum()


# Two clips of 16 frames, as [B, C, T, H, W].
CLIPS = {
    "every other frame": (nn.Conv3d(3, 2, 1), lambda net, clips: net(clips[:, :, ::2]), 16),
    "cropped pictures": (nn.Conv3d(3, 2, 1), lambda net, clips: net(clips[..., :5, :5]), 32),
    "as pictures": (nn.Conv2d(3, 2, 1), lambda net, clips: net(clips[:, :, :5].transpose(1, 2).flatten(0, 1)), 10),
    "one at a time": (nn.Conv2d(3, 2, 1), lambda net, clips: sum(net(clips[:, :, t]) for t in range(6)), 12),
    "channels last": (nn.Linear(3, 2), lambda net, clips: net(clips[:, :, :7].movedim(1, -1)), 14),
    "two views": (nn.Conv3d(3, 2, 1), lambda net, clips: net(clips) + net(clips.flip(-1)), 32),
    "two pathways": (TwoPathways(), lambda net, clips: net([clips[:, :, ::8], clips[:, :, ::2]]), 16),
    "stacked as channels": (nn.Conv2d(48, 2, 1), lambda net, clips: net(clips.flatten(1, 2)), 32),
}


@pytest.mark.parametrize("name", CLIPS)
def test_frames_are_those_that_the_model_received(name):
    net, call, frames = CLIPS[name]
    batch = {"video": torch.ones(2, 3, 16, 8, 8)}
    assert counts(net, lambda net, batch: call(net, batch["video"]).sum(), batch) == (2, None, None, None, frames)


@pytest.mark.parametrize("channels", [1, 3])
def test_grey_frames_that_are_thinned_out(channels):
    def step(net, batch):
        return net(batch["video"][:, :, ::4].mean(1, keepdim=True)).sum()

    assert counts(nn.Conv3d(1, 2, 1), step, {"video": torch.ones(2, channels, 16, 8, 8)})[-1] == 8


def test_a_last_batch_of_one_clip_is_no_bag_of_tiles():
    module = Module(nn.Conv2d(3, 2, 1), lambda net, clips: net(clips.flatten(0, 1)).sum())
    assert fit(module, list(torch.ones(9, 6, 3, 8, 8).split(2))).summary.totals["frames"] == 9 * 6


def test_clips_that_are_cut_to_another_length_in_each_step():
    def step(net, batch):
        return net(batch["video"][:, :, : 16 - next(turns) % 3 * 4]).sum()

    turns = itertools.count()
    run = fit(Module(nn.Conv3d(3, 2, 1), step), [{"video": torch.ones(2, 3, 16, 8, 8)}] * 30)
    assert run.summary.totals["frames"] == 10 * 2 * (16 + 12 + 8)


def test_tokens_whose_ratio_is_clipped_are_scored_all_the_same():
    def step(net, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        new = log_probs(net(ids, mask).logits[:, :-1], ids[:, 1:])
        ratio = (new - new.detach() + (torch.arange(8) % 4 == 0)).exp()
        return -(torch.min(ratio, ratio.clamp(0.8, 1.2)) * mask[:, 1:]).sum()

    assert counts(llama(), step, padded([9, 6])) == (2, 15, 3, 13, None)


@pytest.mark.parametrize(
    ("choose", "loss_tokens"),
    [
        (lambda values, mask: values[mask], 15),
        (lambda values, mask: values.flatten(0, 1)[mask.flatten()], 15),
        (lambda values, mask: values[torch.arange(2), mask.sum(1) - 1], None),  # a class for each row
    ],
)
def test_a_tagger_that_picks_its_positions_before_the_loss(choose, loss_tokens):
    def step(net, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"].bool()
        return F.cross_entropy(choose(net(ids), mask), choose(ids % 5, mask))

    batch = {key: padded([9, 6])[key] for key in ("input_ids", "attention_mask")}
    assert counts(nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 5)), step, batch) == (2, 15, 3, loss_tokens, None)


def test_rows_that_are_cut_and_then_looked_up_by_hand_have_no_tokens_and_one_message():
    def step(net, batch):
        return net(inputs_embeds=net.model.embed_tokens.weight[batch["input_ids"][:, :5]]).logits.sum()

    run = fit(Module(llama(), step), [padded([9, 6])] * 10)
    (message,) = run.warnings
    assert "Tokens are not counted" in message and "shorter rows" in message
    assert (run.summary.totals["samples"], run.summary.totals["tokens"]) == (20, None)


def test_a_second_text_that_the_step_makes_does_not_borrow_the_batchs_mask():
    def step(net, batch):
        return net(**batch).loss + net(replayed, labels=replayed).loss

    replayed = torch.arange(10, 24).view(2, 7).flip(1)
    assert counts(llama(), step, padded([9, 4])) == (2, 13 + 14, 5, 11 + 12, None)


def test_what_another_thread_gives_the_model_is_not_the_steps():
    def step(net, batch):
        actor.submit(net, ints(1, 7)).result()
        return net(**batch).loss

    with ThreadPoolExecutor(1) as actor:
        totals = fit(Module(llama(), step), [padded([8, 5])] * 5).summary.totals
    assert (totals["tokens"], totals["loss_tokens"]) == (5 * 13, 5 * 11)
