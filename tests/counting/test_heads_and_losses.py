"""Loss tokens, for each way to write a loss and each kind of head. The step counts by hand."""

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from tests.counting.test_witness import counts, cross_entropy, ints, log_probs
from tests.helpers import Module, fit, padded
from tests.models import SIZES

TAGS = 5


class Net(nn.Module):
    """With no `classes`, it scores the vocabulary by its embedding's weight."""

    def __init__(self, classes=None):
        super().__init__()
        self.embed, self.body = nn.Embedding(100, 8), nn.GRU(8, 8, batch_first=True)
        self.head = classes and nn.Linear(8, classes)

    def forward(self, ids):
        hidden, _ = self.body(self.embed(ids))
        return self.head(hidden) if self.head else hidden @ self.embed.weight.T


def batches():
    for _ in range(8):
        ids = pad_sequence([torch.randint(1, 100, (length,)) for length in torch.randint(7, 13, (4,))], True)
        yield {"input_ids": ids, "attention_mask": (ids != 0).long(), "tags": ids % TAGS}


def each(logits, tags):
    return F.cross_entropy(logits.mT, tags, reduction="none")


def one_hot(tags, logits):
    return F.one_hot(tags, logits.shape[-1]).float()


LOSSES = {
    "indexed afterwards": lambda logits, tags, mask: each(logits, tags)[mask].mean(),
    "a dot product": lambda logits, tags, mask: each(logits, tags).flatten() @ mask.flatten().float(),
    "gathered": lambda logits, tags, mask: -(logits.log_softmax(-1).gather(-1, tags[..., None])[..., 0] * mask).sum(),
    "binary": lambda logits, tags, mask: F.binary_cross_entropy_with_logits(logits[mask], one_hot(tags, logits)[mask]),
    "dice": lambda logits, tags, mask: -(logits.softmax(-1) * mask[..., None] * one_hot(tags, logits)).sum(),
    "row by row": lambda *rows: sum(F.cross_entropy(logits[mask], tags[mask]) for logits, tags, mask in zip(*rows)),
    "by two masks": lambda logits, tags, mask: (
        ((losses := each(logits, tags)) * (mask & (tags > 2))).sum() + 2 * (losses * (mask & (tags <= 2))).sum()
    ),
}


@pytest.mark.parametrize("skips_some", [False, True])
@pytest.mark.parametrize("classes", [TAGS, 100, None], ids=["tagger", "vocabulary", "no layer"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_heads_gradient_checks_any_loss(name, classes, skips_some):
    scored = []

    def step(net, batch):
        ids = batch["input_ids"]
        mask = ids % 4 != 0 if skips_some else ids != 0
        scored.append(int(mask.sum()))
        return LOSSES[name](net(ids), batch["tags"], mask)

    run = fit(Module(Net(classes), step), list(batches()))
    assert (run.summary.totals["loss_tokens"], run.warnings) == (sum(scored), [])


def test_a_token_whose_logits_are_all_dropped_out_is_scored_all_the_same():
    def step(net, batch):
        tags = (batch["tags"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
        return F.cross_entropy(F.dropout(net(batch["input_ids"])).flatten(0, 1), tags.flatten())

    data = list(batches())
    assert fit(Module(Net(2), step), data).summary.totals["loss_tokens"] == sum(b["attention_mask"].sum() for b in data)


def test_a_tagger_whose_head_runs_on_packed_rows():
    def step(net, batch):
        ids, tags, lengths = batch
        hidden, _ = net.body(pack_padded_sequence(net.embed(ids), lengths, True, False))
        return F.cross_entropy(net.head(hidden.data), pack_padded_sequence(tags, lengths, True, False).data)

    data = [(batch["input_ids"], batch["tags"], batch["attention_mask"].sum(1)) for batch in batches()]
    assert fit(Module(Net(TAGS), step), data).summary.totals["loss_tokens"] == sum(batch[2].sum() for batch in data)


BY_ROW = {
    "an answer's span": (T.BertForQuestionAnswering, T.BertConfig(**SIZES), ("start_positions", "end_positions")),
    "the last token's score": (
        T.LlamaForSequenceClassification,
        T.LlamaConfig(**SIZES, pad_token_id=0, num_labels=1),
        ("labels",),
    ),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_a_head_that_runs_at_each_token_but_scores_rows_has_no_loss_tokens(name):
    model, config, targets = BY_ROW[name]

    def step(net, batch):
        labels = dict.fromkeys(targets, torch.ones(4, dtype=torch.float if config.num_labels == 1 else torch.long))
        return net(batch["input_ids"], batch["attention_mask"], **labels).loss

    run = fit(Module(model(config), step), list(batches()))
    assert "tokens" in run.summary.totals and "loss_tokens" not in run.summary.totals


def test_integers_that_the_model_takes_as_numbers_are_no_tokens():
    def step(net, batch):
        return F.l1_loss(net(batch[0][:, None] / 32768), batch[1][:, None] / 32768)

    sound = torch.randint(1000, (4, 50), dtype=torch.int16)
    run = fit(Module(nn.Conv1d(1, 1, 1), step), [(sound, sound + 1)] * 5)
    assert run.summary.totals.keys() == {"batches", "samples", "flops"} and not run.warnings


CUTS = {
    "the last columns": lambda ids: [ids[:, -9:]],
    "all but the first": lambda ids: [ids[:, 1:]],
    "stretches of time": lambda ids: ids.split(3, 1),
    "one row at a time": lambda ids: ids.split(1),
}


@pytest.mark.parametrize("marker", ["lengths", "mask", "mask on the left"])
@pytest.mark.parametrize("name", CUTS)
def test_the_padding_of_rows_that_the_step_cuts_and_passes_on_without_a_mask(name, marker):
    def batch_of(ids):
        ids = ids.flip(1) if marker == "mask on the left" else ids
        marks = {"lengths": (ids != 0).sum(1)} if marker == "lengths" else {"attention_mask": ids != 0}
        return {"input_ids": ids, **marks}

    def step(net, batch):
        return sum(net(part).square().mean() for part in CUTS[name](batch["input_ids"]))

    data = [batch_of(F.pad(batch["input_ids"], (0, 1))) for batch in batches()]
    tokens = sum(part.count_nonzero() for batch in data for part in CUTS[name](batch["input_ids"]))
    assert fit(Module(Net(3), step), data).summary.totals["tokens"] == tokens


def test_a_hidden_layer_that_is_as_wide_as_the_vocabulary_is_no_head():
    net = T.GPT2ForSequenceClassification(T.GPT2Config(n_embd=25, n_layer=1, n_head=1, vocab_size=100, pad_token_id=0))
    batch = {"input_ids": torch.randint(1, 100, (4, 9)), "labels": torch.tensor([0, 1, 1, 0])}
    assert "loss_tokens" not in fit(Module(net, lambda net, batch: net(**batch).loss), [batch] * 5).summary.totals


def test_a_field_that_picks_the_tokens_to_pool_is_no_tags():
    def step(net, batch):
        pooled = (net(batch["input_ids"]) * batch["entity"][..., None]).sum(1)
        return F.mse_loss(pooled, torch.ones(4, TAGS))

    batch = {"input_ids": torch.randint(1, 100, (4, 9)), "entity": torch.eye(4, 9).long()}
    assert "loss_tokens" not in fit(Module(Net(TAGS), step), [batch] * 5).summary.totals


@pytest.mark.parametrize(
    "pack", [lambda logits: (logits, None), lambda logits: {"logits": logits}], ids=["tuple", "dict"]
)
def test_a_model_that_is_its_own_head_and_returns_more_than_logits(pack):
    class ReturnsMore(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 100), nn.Linear(100, 8), nn.GRU(8, 8, batch_first=True))

        def forward(self, ids):
            return pack(super().forward(ids))

    def step(net, batch):
        output = net(batch["input_ids"])
        logits = output["logits"] if isinstance(output, dict) else output[0]
        return logits[:, 2:7].square().sum()

    run = fit(Module(ReturnsMore(), step), [{"input_ids": torch.randint(1, 100, (4, 9))}] * 8)
    assert run.summary.totals["loss_tokens"] == 8 * 4 * 5


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_logits_that_a_compiled_model_returns_beside_its_loss_are_no_head(is_wrapped):
    class Scores(Net):
        def forward(self, input_ids, labels):
            logits = self.head(self.embed(input_ids))
            return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, **batch):
            return self.inner(**batch)

    net = torch.compile(Scores(100), backend="aot_eager")
    batch = {"input_ids": torch.randint(1, 50, (4, 9)), "labels": torch.randint(50, 100, (4, 9))}
    run = fit(Module(Wrapper(net) if is_wrapped else net, lambda net, batch: net(**batch)["loss"]), [batch] * 5)
    assert run.summary.totals["loss_tokens"] == 5 * 36


def test_a_head_that_is_pooled_to_a_weight_for_each_word_scores_no_tokens():
    def step(net, batch):
        words = net(batch["input_ids"]).relu().log1p().amax(1)
        return F.cross_entropy(words @ words.T, torch.arange(len(words)))

    assert counts(Net(100), step, {"input_ids": ints(3, 7)}) == (3, 21, 0, None, None)


def test_a_head_that_is_also_pooled_keeps_its_loss_tokens():
    def step(net, batch):
        logits = net(batch["input_ids"])
        return cross_entropy(logits[:, :-1], batch["input_ids"][:, 1:]) + logits.mean(1).square().sum()

    assert counts(Net(100), step, {"input_ids": ints(3, 7)}) == (3, 21, 0, 18, None)


def test_a_tagger_whose_last_layer_is_a_convolution():
    def step(net, batch):
        logits = net["tags"](net["words"](batch["input_ids"]).mT).mT
        losses = F.binary_cross_entropy_with_logits(logits, F.one_hot(batch["tags"], TAGS).float(), reduction="none")
        return losses[batch["tags"] > 0].sum()

    net = nn.ModuleDict({"words": nn.Embedding(100, 8), "tags": nn.Conv1d(8, TAGS, 3, padding=1)})
    tags = torch.tensor([[1, 2, 0, 4, 3, 0, 0], [1, 0, 0, 0, 2, 2, 2]])
    assert counts(net, step, {"input_ids": ints(2, 7), "tags": tags}) == (2, 14, 0, 8, None)


@pytest.mark.parametrize("words", [(9, 5, 4, 5), (5, 9, 4, 5)], ids=["at first", "later"])
def test_a_loss_over_words_that_only_now_and_then_number_as_many_as_the_tokens(words):
    def step(net, batch):
        tags = batch["word_tags"]
        return cross_entropy(net.head(net.embed(batch["input_ids"])[:, : tags.shape[1]]).tanh(), tags)

    net = Net(8)  # as wide as a hidden state, so nothing else shows it for a tagger
    run = fit(Module(net, step), [{"input_ids": ints(2, 9), "word_tags": ints(2, count) % 8} for count in words])
    assert run.summary.totals["loss_tokens"] is None
    assert len(run.warnings) == 1 and "Loss tokens are not counted" in run.warnings[0]


def test_a_second_loss_on_the_chosen_half_of_the_rows_adds_no_loss_tokens():
    def step(net, batch):
        logits, is_answer = net(batch["input_ids"])[:, :-1], batch["answers"][:, 1:]
        targets = batch["input_ids"][:, 1:]
        chosen, rejected = (log_probs(logits, targets) * is_answer).sum(1).chunk(2)
        on_chosen = cross_entropy(logits[:2], targets.masked_fill(~is_answer, -100)[:2])
        return on_chosen - F.logsigmoid(chosen - rejected).mean()

    answers = torch.arange(9) >= torch.tensor([[2], [6], [4], [5]])
    assert counts(Net(100), step, {"input_ids": ints(4, 9), "answers": answers})[3] == 7 + 3 + 5 + 4


def test_a_loss_that_adds_up_each_rows_score_column_by_column_as_a_crf_does():
    def step(net, batch):
        emissions, tags, is_real = net(batch["input_ids"]), batch["tags"], batch["attention_mask"]
        score = sum(emissions[torch.arange(3), column, tags[:, column]] * is_real[:, column] for column in range(7))
        return -score.sum()

    batch = padded([7, 3, 5])
    batch["tags"] = batch.pop("labels").clamp(min=0) % TAGS
    assert counts(Net(TAGS), step, batch) == (3, 15, 6, 15, None)


def transcribe(net, batch):
    sound, sound_lengths, transcripts, lengths = batch
    return F.ctc_loss(net(sound).log_softmax(-1).transpose(0, 1), transcripts, sound_lengths, lengths)


def utterances(lengths, end_to_end):
    transcripts = [torch.randint(1, TAGS, (length,)) for length in lengths]
    joined = torch.cat(transcripts) if end_to_end else pad_sequence(transcripts, batch_first=True)
    return torch.randn(3, 20, 8), torch.tensor([20, 14, 17]), joined, torch.tensor(lengths)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_the_transcripts_of_a_ctc_loss_need_no_name(end_to_end):
    batches = [utterances(lengths, end_to_end) for lengths in [(4, 2, 6), (1, 5, 6), (3, 3, 6)] * 3]
    run = fit(Module(nn.Linear(8, TAGS), transcribe), batches, {"log_every_n_steps": 5})
    assert (run.summary.totals["samples"], run.summary.totals["loss_tokens"], run.warnings) == (27, 108, [])
    assert "tokens" not in run.summary.totals


def test_transcripts_that_the_step_changes_are_not_counted_by_the_batchs_lengths():
    def step(net, batch):
        return transcribe(net, (*batch[:3], batch[3] - 1))

    assert counts(nn.Linear(8, TAGS), step, utterances((4, 2, 6), False))[3] is None
