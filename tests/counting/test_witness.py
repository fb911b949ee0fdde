"""Steps that do not feed their batch straight to the model. Each count is worked out by hand."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_throughput import BatchCounts, ThroughputMFUCallback
from tests import models as M
from tests.helpers import Batches, Module, fit, make_trainer, padded
from tests.models import Tiny, llama, lm_loss
from tests.versions import assert_only_compiled_flops_may_lack

STEPS = 5  # the last three are not observed


def ints(*shape):
    return torch.randint(2, 100, shape)


def counts(net, step, batch, compiled=False, **options):
    """For one batch: samples, tokens, padding, loss tokens and frames."""
    run = fit(Module(torch.compile(net, backend="eager") if compiled else net, step), [batch] * STEPS, **options)
    if compiled:
        assert_only_compiled_flops_may_lack(run.warnings)
    else:
        assert run.warnings == []
    return tuple(total and total / STEPS for total in map(run.summary.totals.get, BatchCounts._fields))


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def log_probs(logits, targets):
    return logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def without_mask(*lengths):
    return {key: value for key, value in padded(lengths).items() if key != "attention_mask"}


@pytest.mark.parametrize(
    ("lengths", "expected"), [((32, 8, 8, 8), (4, 56, 72, 52, None)), ((8, 7), (2, 15, 1, 13, None))]
)
def test_padding_that_only_the_labels_show(lengths, expected):
    assert counts(llama(), lm_loss, without_mask(*lengths)) == expected
    assert counts(None, None, without_mask(*lengths)) == expected


def test_padding_with_the_end_of_text_token():
    ids = torch.tensor([[5, 6, 9, 9, 9, 9], [5, 9, 7, 8, 4, 9]])
    labels = torch.tensor([[5, 6, 9, -100, -100, -100], [5, 9, 7, 8, 4, 9]])
    assert counts(llama(), lm_loss, {"input_ids": ids, "labels": labels}) == (2, 9, 3, 7, None)


@pytest.mark.parametrize("pad_token_id", [None, 0])
def test_padding_on_the_left_with_no_mask(pad_token_id):
    batch = padded([16, 12, 3], left=True)
    del batch["attention_mask"]
    assert counts(llama(pad_token_id=pad_token_id), lm_loss, batch) == (3, 31, 17, 15 + 12 + 3, None)


def test_prompts_that_begin_alike_are_no_padding():
    ids = F.pad(torch.arange(2, 26).view(2, 12), (4, 0), value=1)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(16) < 6, -100)}
    assert counts(llama(), lm_loss, batch) == (2, 32, 0, 20, None)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_step_that_skips_its_batch_has_samples_and_no_tokens(runs_backward):
    class Skipping(Module):
        def training_step(self, batch, index):
            if index % 3 == 2:
                return self.lone * 0 if runs_backward else None
            return super().training_step(batch, index)

    torch.compiler.reset()
    totals = fit(Skipping(llama(), lm_loss), [padded([8, 5])] * 12).summary.totals
    assert (totals["samples"], totals["tokens"], totals["loss_tokens"]) == (24, 8 * 13, 8 * 11)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("order", [("ids", "lengths", "tags"), ("ids", "tags", "lengths")])
def test_a_tagger_that_packs_its_rows(batch_first, order):
    def step(net, batch):
        named = dict(zip(order, batch))
        rows = pack_padded_sequence(net["embed"](named["ids"]), named["lengths"], batch_first)
        hidden, _ = pad_packed_sequence(net["lstm"](rows)[0], batch_first)
        return cross_entropy(net["head"](hidden), named["tags"])

    net = nn.ModuleDict({"embed": nn.Embedding(100, 8), "lstm": nn.LSTM(8, 8), "head": nn.Linear(8, 5)})
    lengths = [9, 6, 5]  # the last tag of the second row is 0, as the padding after it is
    fields = {
        "ids": pad_sequence([ints(length) for length in lengths], batch_first),
        "lengths": torch.tensor(lengths),
        "tags": pad_sequence([torch.arange(length) % 5 for length in lengths], batch_first, -100),
    }
    assert counts(net, step, tuple(fields[name] for name in order)) == (3, 20, 7, 20, None)


def test_a_block_with_time_first_that_the_step_slices():
    def step(net, ids):
        return cross_entropy(net["head"](net["lstm"](net["embed"](ids[:-1]))[0]), ids[1:])

    net = nn.ModuleDict({"embed": nn.Embedding(100, 8), "lstm": nn.LSTM(8, 8), "head": nn.Linear(8, 100)})
    assert counts(net, step, ints(17, 4)) == (4, 64, 0, 64, None)


@pytest.mark.parametrize("form", [tuple, dict])
def test_a_mask_over_the_prompt_marks_no_padding(form):
    def step(net, batch):
        ids, targets, mask = batch.values() if form is dict else batch
        return (F.cross_entropy(net(ids).logits.mT, targets, reduction="none") * mask).sum()

    batch = {"input_ids": ints(2, 16), "targets": ints(2, 16), "mask": torch.arange(16) >= torch.tensor([[4], [10]])}
    assert counts(llama(), step, batch if form is dict else tuple(batch.values())) == (2, 32, 0, 12 + 6, None)


def test_a_causal_mask_as_large_as_the_batch_marks_no_padding():
    class Causal(nn.Sequential):
        def forward(self, ids, mask):
            return super().forward(ids)

    def step(net, batch):
        return cross_entropy(net(batch["input_ids"], torch.ones(8, 8).tril()), batch["targets"])

    net = Causal(nn.Embedding(100, 8), nn.Linear(8, 100))
    assert counts(net, step, {"input_ids": ints(8, 8), "targets": ints(8, 8)}) == (8, 64, 0, 64, None)


def test_a_position_that_two_losses_score_counts_once():
    def step(net, batch):
        output = net(**batch, output_hidden_states=True)
        return output.loss + cross_entropy(net.lm_head(output.hidden_states[1])[:, :-1], batch["labels"][:, 1:])

    assert counts(llama(), step, padded([8, 5])) == (2, 13, 3, 11, None)


def test_rows_that_are_cut_off_in_a_prompt_have_no_padding():
    ids = torch.arange(2, 66).view(4, 16)
    labels = ids.clone()
    labels[:2, 12:] = -100
    assert counts(llama(), lm_loss, {"input_ids": ids, "labels": labels}) == (4, 64, 0, 2 * 11 + 2 * 15, None)


def test_the_unscored_last_tokens_of_masked_language_modelling_are_no_padding():
    ids = ints(4, 16).index_fill(1, torch.tensor([15]), 3)
    labels = torch.full_like(ids, -100).index_fill(1, torch.tensor([2, 9]), 50)
    net = T.BertForMaskedLM(T.BertConfig(**M.SIZES))
    assert counts(net, lm_loss, {"input_ids": ids, "labels": labels}) == (4, 64, 0, 8, None)


@pytest.mark.parametrize("wrap", [lambda ids: ids, lambda ids: {"input_ids": ids}], ids=["bare", "named"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_that_the_step_slices(wrap, compiled):
    def step(net, batch):
        ids = batch["input_ids"] if isinstance(batch, dict) else batch
        return cross_entropy(net(ids[:, :-1].contiguous()), ids[:, 1:])

    assert counts(Tiny(), step, wrap(ints(8, 17)), compiled) == (8, 128, 0, 128, None)


def test_labels_that_are_made_in_the_step():
    assert counts(llama(), lm_loss, {"input_ids": ints(2, 16)}) == (2, 32, 0, 30, None)


MASK = torch.arange(100) < torch.tensor([10, 10, 10, 100])[:, None]
LOSSES = {
    "times a mask": lambda logits, y, m: (cross_entropy(logits, y, reduction="none") * m.flatten()).sum(),
    "filled labels": lambda logits, y, m: cross_entropy(logits, y.masked_fill(~m, -100)),
    "smoothed": lambda logits, y, m: cross_entropy(logits, y.masked_fill(~m, -1), ignore_index=-1, label_smoothing=0.1),
    "classes second": lambda logits, y, m: F.cross_entropy(logits.transpose(1, 2), y, reduction="none")[m].mean(),
    "chosen first": lambda logits, y, m: F.cross_entropy(logits[m], y[m]),
    "gathered": lambda logits, y, m: -((log_probs(logits, y) * m).sum(1) / m.sum(1)).mean(),
    "where": lambda logits, y, m: -torch.where(m, log_probs(logits, y), 0).sum(),
    "one-hot": lambda logits, y, m: -((F.one_hot(y, 100) * logits.log_softmax(-1)).sum(-1) * m).sum(),
    "in chunks": lambda logits, y, m: torch.cat(
        [
            F.cross_entropy(chunk, targets, reduction="none")
            for chunk, targets in zip(logits.flatten(0, 1).split(64), y.masked_fill(~m, -100).flatten().split(64))
        ]
    ).sum(),
    "with a z-loss": lambda logits, y, m: cross_entropy(logits, y.masked_fill(~m, -100)) + logits.logsumexp(-1).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_however_the_loss_is_written(name):
    def step(net, batch):
        return LOSSES[name](net(batch["input_ids"]).logits, batch["target_ids"], batch["target_mask"])

    batch = {"input_ids": torch.arange(400).view(4, 100) % 97, "target_ids": ints(4, 100), "target_mask": MASK}
    assert counts(llama(), step, batch) == (4, 400, 0, 130, None)


ODD_LOSSES = {
    "distillation": lambda logits, y, keep: logits.log_softmax(-1).neg().mean(-1)[keep].sum(),
    "soft labels": lambda logits, y, keep: F.cross_entropy(logits[keep], torch.rand_like(logits).softmax(-1)[keep]),
    "dot product": lambda logits, y, keep: cross_entropy(logits, y, reduction="none") @ keep.flatten().float(),
    "row by row": lambda logits, y, keep: sum((row * mask).sum() for row, mask in zip(-log_probs(logits, y), keep)),
}


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("name", ODD_LOSSES)
def test_a_loss_that_no_labels_describe_is_counted_by_the_heads_gradient(name, accumulate):
    def step(net, batch):
        keep = torch.arange(9) < torch.tensor([[3], [2 + next(turns) % 5]])
        return ODD_LOSSES[name](net(batch["input_ids"]).logits, batch["input_ids"], keep)

    turns = itertools.count()
    run = fit(
        Module(llama(), step), [padded([9, 9])] * 20, {"log_every_n_steps": 2, "accumulate_grad_batches": accumulate}
    )
    assert run.warnings == []
    assert (run.summary.totals["tokens"], run.summary.totals["loss_tokens"]) == (
        18 * 20,
        20 * 3 + 4 * (2 + 3 + 4 + 5 + 6),
    )


def test_such_a_loss_in_float16_is_absent_with_one_message():
    def step(net, batch):
        return net(batch["input_ids"]).logits[:, ::3].float().square().mean()

    run = fit(Module(llama().half(), step), [padded([9, 9])] * STEPS)
    (message,) = run.warnings
    assert "Loss tokens" in message and "throughput" in message
    assert (run.summary.totals["tokens"], run.summary.totals["loss_tokens"]) == (18 * STEPS, None)


def test_an_ignore_index_of_the_losss_own():
    y = ints(4, 32)
    y[:, ::2] = 0
    found = counts(Tiny(), lambda net, b: cross_entropy(net(b[0]), b[1], ignore_index=0), (ints(4, 32), y))
    assert found == (4, 128, 0, 64, None)


def test_labels_that_are_drawn_anew_in_each_step():
    scored = []

    def step(net, batch):
        chosen = torch.rand(4, 16) < 0.3
        scored.append(int(chosen.sum()))
        ids = batch["input_ids"]
        return net(ids.masked_fill(chosen, 1), labels=ids.masked_fill(~chosen, -100)).loss

    run = fit(Module(T.BertForMaskedLM(T.BertConfig(**M.SIZES)), step), [{"input_ids": ints(4, 16)}] * 20)
    assert (run.summary.totals["tokens"], run.summary.totals["loss_tokens"]) == (20 * 64, sum(scored))


def test_strings_that_the_step_tokenises():
    def step(net, texts):
        return lm_loss(net, padded([len(text.split()) for text in texts]))

    batches = [["a b c", "a " * (4 + i)] for i in range(16)]
    run = fit(Module(llama(), step), batches)
    assert (run.summary.totals["samples"], run.summary.totals["tokens"]) == (32, 16 * 7 + 120)
    assert run.summary.rates["throughput/device/mfu"] and not run.warnings


@pytest.mark.parametrize("passes_mask", [True, False])
def test_only_the_padding_that_ran(passes_mask):
    def step(net, batch):
        trimmed = {key: value[:, :40] for key, value in batch.items() if passes_mask or key != "attention_mask"}
        return lm_loss(net, trimmed)

    assert counts(llama(), step, padded([40, 16], 512)) == (2, 56, 24, 54, None)


def test_completions_that_the_step_generates():
    def step(net, batch):
        options = {"max_new_tokens": 24, "min_new_tokens": 24, "num_return_sequences": 4, "use_cache": True}
        ids = net.generate(**batch, do_sample=True, pad_token_id=0, **options)
        scores = log_probs(net(ids, attention_mask=torch.ones_like(ids)).logits[:, 7:-1], ids[:, 8:])
        advantages = torch.tensor([1.0, -1, 1, -1, 0, 0, 0, 0])  # all answers to the second prompt are as good
        return -(scores * advantages[:, None]).mean()

    batch = {"input_ids": ints(2, 8), "attention_mask": torch.ones(2, 8).long()}
    assert counts(llama(), step, batch) == (2, 256, 0, 192, None)


@pytest.mark.parametrize(
    "step",
    [
        lambda net, batch: lm_loss(net[0], batch) + lm_loss(net[0], batch),
        lambda net, batch: sum(lm_loss(net[0], {k: v.clone() for k, v in batch.items()}) for _ in range(2)),
        lambda net, batch: lm_loss(net[0], batch) + torch.no_grad()(lm_loss)(net[1], batch),
    ],
    ids=["twice", "twice on copies", "a reference model"],
)
def test_several_passes_count_once(step):
    assert counts(nn.ModuleList([llama(), llama()]), step, padded([8, 5])) == (2, 13, 3, 11, None)


def test_an_optimizer_that_calls_its_closure_again():
    module = Module(llama(), lm_loss, lambda module: torch.optim.LBFGS(module.parameters(), max_iter=3, lr=0.01))
    totals = fit(module, [padded([8, 5])] * STEPS).summary.totals
    assert (totals["tokens"], totals["loss_tokens"]) == (13 * STEPS, 11 * STEPS)


def test_examples_of_different_lengths_that_the_model_takes_one_by_one():
    def step(net, clouds):
        return sum(net(cloud).sum() for cloud in clouds)

    clouds = [torch.randn(points, 3) for points in (5, 7, 6)]
    assert fit(Module(torch.nn.Linear(3, 4), step), [clouds] * 4).log["seen/samples"] == [3, 6, 9, 12]


def test_two_towers_count_both():
    def step(net, batch):
        return sum(tower(**batch[side])[0].mean() for tower, side in zip(net, ("query", "passage")))

    net = nn.ModuleList(T.BertModel(T.BertConfig(**M.SIZES)) for _ in range(2))
    batch = {"query": padded([8, 3]), "passage": padded([8, 6])}
    batch = {side: {key: text[key] for key in ("input_ids", "attention_mask")} for side, text in batch.items()}
    assert counts(net, step, batch) == (2, 25, 7, None, None)


def test_the_items_that_a_recommender_scores_are_no_tokens():
    def step(net, batch):
        hidden = net["mix"](net["item"](batch[0]))
        return (hidden * (net["item"](batch[1]) - net["item"](batch[2]))).sum()

    net = nn.ModuleDict({"item": nn.Embedding(100, 8, padding_idx=0), "mix": nn.Linear(8, 8)})
    history, liked, others = (padded([8, 3], left=True)["input_ids"] for _ in range(3))
    assert counts(net, step, (history, liked, others)) == (2, 11, 5, 11, None)


def test_the_characters_of_words_are_no_further_tokens():
    def step(net, batch):
        spelling = net["characters"](batch["characters"]).mean(2)
        return cross_entropy(net["head"](net["words"](batch["input_ids"]) + spelling), batch["labels"])

    net = nn.ModuleDict({"characters": nn.Embedding(100, 8), "words": nn.Embedding(100, 8), "head": nn.Linear(8, 100)})
    assert counts(net, step, {**padded([8, 5]), "characters": ints(2, 8, 6)}) == (2, 13, 3, 13, None)


def test_ids_that_the_model_transposes():
    net = T.XLNetModel(T.XLNetConfig(vocab_size=100, d_model=16, n_layer=1, n_head=2, d_inner=32))
    batch = padded([8, 5, 2])
    del batch["labels"]
    assert counts(net, lambda net, batch: net(**batch)[0].mean(), batch) == (3, 15, 9, None, None)


def test_an_encoder_decoder_has_its_source_for_tokens():
    from tests.flops.test_models import own_loss, t5

    batch = {**padded([8, 5]), "labels": padded([8, 2])["labels"]}
    assert counts(t5(), own_loss, batch) == (2, 13, 3, 10, None)


def test_a_mask_that_is_true_on_padding():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.layer = nn.Embedding(100, 16), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)

        def forward(self, x, mask):
            return self.layer(self.embed(x), src_key_padding_mask=mask).mean()

    batch = padded([8, 6])["input_ids"], ints(2)
    assert counts(Encoder(), lambda net, b: net(b[0], b[0] == 0), batch) == (2, 14, 2, None, None)


@pytest.mark.parametrize("layer", [lambda: nn.LSTM(16, 16), lambda: nn.TransformerEncoderLayer(16, 2, 16)])
def test_time_first(layer):
    def step(net, batch):
        hidden = net[1](net[0](batch[0]))
        return cross_entropy(net[2](hidden[0] if isinstance(hidden, tuple) else hidden), batch[1])

    net = nn.ModuleList([nn.Embedding(100, 16), layer(), nn.Linear(16, 100)])
    assert counts(net, step, (ints(32, 4), ints(32, 4))) == (4, 128, 0, 128, None)


def positions(*lengths, width=0):
    found = torch.cat([torch.arange(length) for length in lengths])
    return F.pad(found, (0, max(width - len(found), 0)))[None]


def block_mask(*lengths):
    return torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()[None, None]


PACKED = {
    "position 0 as padding": (
        {"input_ids": F.pad(ints(1, 42), (0, 22)), "position_ids": positions(20, 13, 9, width=64)},
        (3, 42, 22),
    ),
    "boundaries with and without padding": (
        {
            "tokens": ints(1, 32),
            "cu_seqlens": torch.tensor([[0, 10, 17, 32, -1, -1]]),
            "cu_seqlens_unpadded": torch.tensor([[0, 10, 17, 22, -1, -1]]),
        },
        (3, 22, 10),
    ),
    "rotary positions of three axes": (
        {"input_ids": ints(1, 14), "position_ids": positions(5, 1, 1, 7).expand(3, 1, 14)},
        (4, 14, 0),
    ),
    "lengths": ({"tokens": ints(4, 5), "token_lens": torch.tensor([5, 1, 1, 1])}, (4, 8, 12)),
}


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("runs_a_model", [False, True])
def test_packed_and_padded_rows(name, runs_a_model):
    batch, expected = PACKED[name]
    step = (lambda net, batch: net(next(iter(batch.values()))).mean()) if runs_a_model else None
    assert counts(Tiny(), step, batch)[:3] == expected


def test_padding_that_sees_itself_in_a_block_mask():
    batch = {"input_ids": F.pad(ints(1, 22), (0, 10)), "attention_mask": block_mask(12, 10, *[1] * 10)}
    assert counts(llama(), lm_loss, batch, pad_token_id=0)[:3] == (2, 22, 10)


def test_triples_of_a_knowledge_graph_are_no_tokens():
    def step(net, batch):
        return sum((net[0](t[:, 0]) + net[1](t[:, 1]) - net[0](t[:, 2])).norm() for t in batch)

    net = nn.ModuleList([nn.Embedding(100, 8), nn.Embedding(100, 8)])
    assert counts(net, step, (ints(8, 3), ints(8, 3))) == (8, None, None, None, None)


def floats(*shape):
    return torch.randn(shape)


def first_of(net, batch):
    return net(batch[0]).mean()


SAMPLES = {
    "point clouds": ((floats(32, 1024, 3), floats(32, 1024, 3)), nn.Linear(3, 3), first_of, 32),
    "forecasts": ((floats(4, 96, 7), floats(4, 24, 7)), nn.Linear(7, 3), first_of, 4),
    "square forecasts": ((floats(4, 8, 8), floats(4, 8, 8)), nn.Linear(8, 3), first_of, 4),
    "pairs": (
        [(floats(16000), label) for label in range(8)],
        nn.Linear(16000, 1),
        lambda net, batch: net(torch.stack([waveform for waveform, _ in batch])).mean(),
        8,
    ),
    "a list beside labels": (
        {"bags": [floats(100, 8) for _ in range(4)], "label": ints(4)},
        nn.Linear(8, 1),
        lambda net, batch: sum(net(bag).mean() for bag in batch["bags"]),
        4,
    ),
    "molecules": ({"pos": floats(60, 3), "z": ints(60), "batch": torch.arange(60) // 15}, None, None, 4),
    "offsets": ({"coord": floats(900, 3), "offset": torch.tensor([400, 900])}, None, None, 2),
    "a sampled graph": ({"x": floats(90, 4), "edge_index": ints(2, 300), "batch_size": 16}, None, None, 16),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("runs_a_model", [False, True])
def test_samples(name, runs_a_model):
    batch, net, step, expected = SAMPLES[name]
    if name != "square forecasts" or runs_a_model:  # by their shapes alone, these are two pictures
        assert counts(net, step if runs_a_model else None, batch) == (expected, None, None, None, None)


def test_the_loaders_batch_size_checks_the_axis_and_is_never_the_count():
    def collate(rows):
        return nn.utils.rnn.pad_sequence(rows)

    loader = DataLoader([floats(length, 2) for length in (4, 3, 2, 4, 9, 5, 6, 7, 8, 3)], 4, collate_fn=collate)
    assert fit(Module(), loader).log["seen/samples"] == [4, 8, 10]


FRAMES = {
    "a volume": ({"image": floats(2, 3, 16, 16, 16), "label": ints(2, 16, 16, 16)}, None),
    "an unnamed volume": ((floats(2, 3, 16, 16, 16), ints(2, 1, 16, 16, 16)), None),
    "a bag of tiles": ({"tiles": floats(2, 50, 3, 8, 8), "label": ints(2)}, None),
    "a scan": (floats(2, 1, 8, 16, 16), None),
    "two pathways": ({"video": [floats(2, 3, 4, 8, 8), floats(2, 3, 16, 8, 8)], "label": ints(2)}, 32),
}


@pytest.mark.parametrize("name", FRAMES)
def test_frames(name):
    batch, frames = FRAMES[name]
    assert counts(None, None, batch) == (2, None, None, None, frames)


def test_an_unnamed_bag_of_tiles():
    step = lambda net, batch: net(batch[0].flatten(0, 1)).mean()  # noqa: E731
    assert counts(nn.Conv2d(3, 2, 3), step, (floats(2, 50, 3, 8, 8), ints(2))) == (2, None, None, None, None)


LENGTHS = torch.tensor([16000, 2000, 2000, 2000])


@pytest.mark.parametrize(
    "batch",
    [
        {"audio": floats(4, 16000), "lengths": LENGTHS},
        {"audio": floats(4, 16000), "wav_lens": LENGTHS / 16000},
        {"input_values": floats(4, 16000), "attention_mask": (torch.arange(16000) < LENGTHS[:, None]).long()},
        (floats(4, 16000), LENGTHS),
    ],
    ids=["lengths", "relative", "mask", "unnamed"],
)
def test_the_padding_of_waveforms(time, batch):
    def step(net, batch):
        time.spend(1)
        return net((next(iter(batch.values())) if isinstance(batch, dict) else batch[0])[:, None]).mean()

    summary = fit(Module(nn.Conv1d(1, 2, 10, 10), step), [batch] * 12).summary
    assert summary.rates["throughput/device/useful_mfu"] / summary.rates["throughput/device/mfu"] == pytest.approx(
        22 / 64
    )
    assert summary.findings[0].cause == "padding" and "66%" in summary.findings[0].evidence
    assert "tokens" not in summary.totals


def test_captions_keep_their_key_but_are_not_the_headline(time):
    def step(net, batch):
        time.spend(1)
        with torch.no_grad():
            text = net[0](batch["input_ids"])[0]
        return net[1](batch["pixel_values"]).mean() * text.mean()

    net = nn.ModuleList([T.BertModel(T.BertConfig(**M.SIZES)), nn.Conv2d(3, 3, 3)])
    run = fit(Module(net, step), [{"input_ids": ints(2, 8), "pixel_values": floats(2, 3, 8, 8)}] * STEPS, verbose=True)
    assert run.summary.rates["throughput/tokens_per_sec"] == 16 and run.summary.headline == "samples"
    assert "samples/s" in run.trainer.progress_bar_metrics and "Speed   2 samples/s" in str(run.summary)


def test_evaluation_counts_what_the_model_received():
    def step(net, batch):
        return lm_loss(net, {key: value[:, :8] for key, value in batch.items()})

    trainer = make_trainer(ThroughputMFUCallback(peak_flops=1e9))
    trainer.test(Module(llama(), step), Batches([padded([8, 5], 32)] * STEPS))
    seen = [trainer.callback_metrics[f"test/seen/{name}"] for name in ("tokens", "padding_tokens", "loss_tokens")]
    assert seen == [13 * STEPS, 3 * STEPS, 11 * STEPS]


def with_labels(labels):
    return {**padded([8, 5]), "labels": labels}


OTHER_STEPS = {
    "classes as many as BERT's segments": (
        lambda: T.BertForSequenceClassification(T.BertConfig(**M.SIZES)),
        M.own_loss,
        with_labels(torch.tensor([0, 1])),
        (2, 13, 3, None, None),
    ),
    "a class for each token": (
        lambda: T.BertForTokenClassification(T.BertConfig(**M.SIZES)),
        M.own_loss,
        with_labels(padded([8, 5])["labels"].clamp(max=1)),
        (2, 13, 3, 13, None),
    ),
    "embedded in the step": (
        llama,
        lambda net, b: net(inputs_embeds=net.model.embed_tokens(b.pop("input_ids")), **b).loss,
        padded([8, 5]),
        (2, 13, 3, 11, None),
    ),
    "half of the rows at a time": (
        llama,
        lambda net, b: sum(lm_loss(net, {key: value[i : i + 2] for key, value in b.items()}) for i in (0, 2)),
        padded([8, 5, 8, 2]),
        (4, 23, 9, 19, None),
    ),
    "chunks of columns": (
        Tiny,
        lambda net, b: torch.cat(
            [
                cross_entropy(logits, targets, reduction="none")
                for logits, targets in zip(net(b["input_ids"])[:, :-1].split(4, 1), b["labels"][:, 1:].split(4, 1))
            ]
        ).sum(),
        without_mask(12, 5, 11),
        (3, 28, 8, 25, None),
    ),
    "only the last position": (
        Tiny,
        lambda net, b: F.cross_entropy(net(b[0])[:, -1], b[1]),
        (ints(4, 16), ints(4)),
        (4, 64, 0, 4, None),
    ),
    "the categories of a table": (
        lambda: nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)),
        lambda net, b: net(b[0]).mean(),
        (ints(8, 6) % 7, floats(8, 6, 3)),
        (8, None, None, None, None),
    ),
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_other_steps(name):
    build, step, batch, expected = OTHER_STEPS[name]
    assert counts(build(), step, batch) == expected


def test_preference_pairs_in_one_tensor():
    def collate(pairs):
        batch = padded([8, 5, 6, 7])
        return {"input_ids": batch["input_ids"], "completion_mask": padded([8, 5, 6, 7], prompt=3)["labels"] > 0}

    def step(net, batch):
        scores = log_probs(net(batch["input_ids"]).logits[:, :-1], batch["input_ids"][:, 1:])
        scores[~batch["completion_mask"][:, 1:]] = 0
        return scores.sum()

    totals = fit(Module(llama(), step), DataLoader(range(10), 2, collate_fn=collate)).summary.totals
    assert (totals["samples"], totals["loss_tokens"]) == (10, 5 * 14)


def recurrent(embeds=True):
    layers = {"cell": nn.GRUCell(8, 8), "gru": nn.GRU(100, 8, batch_first=True), "head": nn.Linear(8, 100)}
    return nn.ModuleDict({"embedding": nn.Embedding(100, 8), **layers} if embeds else layers)


def test_a_sliced_block_that_is_made_one_hot():
    def step(net, batch):
        ids = batch["input_ids"]
        return cross_entropy(net["head"](net["gru"](F.one_hot(ids[:, :-1], 100).float())[0]), ids[:, 1:])

    assert counts(recurrent(embeds=False), step, {"input_ids": ints(4, 17)}) == (4, 64, 0, 64, None)


@pytest.mark.parametrize("is_named", [True, False])
def test_rows_that_are_embedded_a_column_at_a_time(is_named):
    def step(net, batch):
        ids, state, loss = batch["input_ids"] if is_named else batch, None, 0
        for column, target in zip(ids.T, ids.T[1:]):
            state = net["cell"](net["embedding"](column), state)
            loss = loss + F.cross_entropy(net["head"](state), target, ignore_index=0)
        return loss

    ids = pad_sequence([ints(12), ints(5)], batch_first=True)
    assert counts(recurrent(), step, {"input_ids": ids} if is_named else ids) == (2, 11 + 5, 6, 11 + 4, None)


@pytest.mark.parametrize("has_mask", [True, False])
def test_labels_that_a_reward_model_never_reads(has_mask):
    def step(net, batch):
        return net.model(batch["input_ids"], batch.get("attention_mask"))[0][:, -1].sum()

    assert counts(llama(), step, padded([8, 6]) if has_mask else without_mask(8, 6)) == (2, 14, 2, None, None)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_padding_whose_class_has_no_weight(reduction):
    def step(net, ids):
        weights = (torch.arange(100) > 0).float()
        return cross_entropy(net(ids[:, :-1]), ids[:, 1:], weight=weights, reduction=reduction).sum()

    ids = pad_sequence([ints(9), ints(6)], batch_first=True)
    assert counts(Tiny(), step, ids) == (2, 8 + 6, 2, 8 + 5, None)


@pytest.mark.parametrize("shares_head", [True, False])
def test_heads_that_predict_several_tokens_ahead(shares_head):
    def step(net, batch):
        hidden, labels = net["model"](batch["input_ids"], batch["attention_mask"])[0], batch["labels"]
        return sum(cross_entropy(head(hidden[:, :-k]), labels[:, k:]) for k, head in enumerate(net["heads"], 1))

    model = llama()
    heads = [model.lm_head if shares_head else copy.deepcopy(model.lm_head) for _ in range(3)]
    net = nn.ModuleDict({"model": model.model, "heads": nn.ModuleList(heads)})
    assert counts(net, step, padded([12, 7])) == (2, 19, 5, 11 + 6, None)


@pytest.mark.parametrize("shift", [lambda ids: ids[:, 1:], lambda ids: ids.roll(-1, 1)[:, :-1]])
def test_shifted_ids_that_are_embedded_again(shift):
    def step(net, batch):
        ids = batch["input_ids"][:, :-1]
        return cross_entropy(net(ids), batch["input_ids"][:, 1:]) + cross_entropy(
            net(shift(ids)), batch["input_ids"][:, 2:]
        )

    assert counts(Tiny(), step, {"input_ids": ints(4, 17)}) == (4, 64, 0, 64, None)


@pytest.mark.parametrize(("models", "tokens"), [(2, 64), (1, 128)])
def test_corrupted_ids_count_again_only_as_a_second_view_for_the_same_model(models, tokens):
    def step(net, batch):
        views = [batch["input_ids"].index_fill(1, torch.tensor([column]), 1) for column in (3, 5)]
        return net[0](views[0]).sum() + net[-1](views[1]).sum()

    net = nn.ModuleList(Tiny() for _ in range(models))
    assert counts(net, step, {"input_ids": ints(4, 16)})[1] == tokens


@pytest.mark.parametrize("stack", [lambda rows: rows.repeat(2, 1), lambda rows: rows.repeat_interleave(3, 0)])
def test_copies_of_the_batch_in_one_call_count_once(stack):
    def step(net, batch):
        return lm_loss(net, {name: stack(rows) for name, rows in batch.items()})

    assert counts(llama(), step, padded([8, 5])) == (2, 13, 3, 11, None)


def test_phonemes_beside_a_spectrogram():
    def step(net, batch):
        return net["cell"](net["embedding"](batch["phonemes"]).mean(1)).sum() + batch["mel"].sum()

    batch = {"phonemes": pad_sequence([ints(12), ints(5)], batch_first=True), "mel": torch.ones(2, 40, 8)}
    assert counts(recurrent(), step, batch) == (2, 17, 7, None, None)


def test_steps_that_leave_the_text_aside_have_no_tokens():
    def step(net, batch):
        loss = net["image"](batch["pixel_values"]).sum()
        return loss if module.global_step % 4 == 3 else loss + net["text"](batch["input_ids"]).sum()

    torch.compiler.reset()  # compiled code could have run the embedding unseen
    module = Module(nn.ModuleDict({"image": nn.Conv2d(3, 2, 3), "text": Tiny()}), step)
    run = fit(module, [{"input_ids": ints(2, 8), "pixel_values": torch.ones(2, 3, 4, 4)}] * 40)
    assert (run.summary.totals["samples"], run.summary.totals["tokens"]) == (80, 30 * 16)


def test_an_embedding_that_is_replaced_in_the_run_still_has_tokens():
    def step(net, batch):
        if module.global_step == 20:
            net.set_input_embeddings(copy.deepcopy(net.get_input_embeddings()))
        return lm_loss(net, batch)

    module = Module(llama(), step)
    totals = fit(module, [padded([8, 5])] * 40).summary.totals
    assert (totals["tokens"], totals["loss_tokens"]) == (40 * 13, 40 * 11)


def test_a_loss_that_is_computed_at_first_but_used_only_later():
    def step(net, batch):
        output = net(**batch, output_hidden_states=True)
        return output.hidden_states[-1].sum() if module.global_step < 15 else output.loss

    module = Module(llama(), step)
    assert fit(module, [padded([8, 5])] * 40).summary.totals["loss_tokens"] == 25 * 11


def test_a_mask_that_begins_to_number_documents_is_not_added_up():
    def batch(step):
        mask = torch.tensor([[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]] if step < 20 else [[1, 1, 2, 2, 0, 0], [1] * 6])
        return {"input_ids": (mask > 0) * 7, "attention_mask": mask, "labels": torch.where(mask > 0, 7, -100)}

    run = fit(Module(M.llama(), M.lm_loss), [batch(step) for step in range(30)], {"log_every_n_steps": 5})
    totals = run.summary.totals
    assert (totals["tokens"], totals["padding_tokens"], totals["loss_tokens"]) == (300, 60, 240)
    assert totals["samples"] == 20 * 2 + 10 * 3
