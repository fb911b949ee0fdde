"""Two texts in one step, with no name to tell a source from a target. Each count is worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn

from tests.counting.test_own_models import rows
from tests.counting.test_witness import counts, cross_entropy, ints
from tests.helpers import Module, fit, padded
from tests.models import llama


class Translator(nn.Module):
    def __init__(self, shares_words=False, embeds_target_first=False):
        super().__init__()
        self.first = nn.Embedding(100, 8)
        self.second = self.first if shares_words else nn.Embedding(100, 8)
        self.reads, self.writes = nn.GRU(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.out = nn.Linear(8, 100)
        self.embeds_target_first = embeds_target_first

    def forward(self, x, y):
        if self.embeds_target_first:
            target, source = self.second(y), self.first(x)
        else:
            source, target = self.first(x), self.second(y)
        return self.out(self.writes(target, self.reads(source)[1])[0])


class ReadsBothAsOneRow(Translator):
    def forward(self, x, y):
        return self.out(self.reads(torch.cat([self.first(x), self.second(y)], 1))[0][:, x.shape[1] :])


class AddsFeatures(Translator):
    def forward(self, x, y):
        return self.out(self.reads(self.second(y) + self.first(x))[0])


def translate(net, batch):
    source, target = batch
    return cross_entropy(net(source, target[:, :-1]), target[:, 1:], ignore_index=0)


@pytest.mark.parametrize("longest_target", [9, 13], ids=["two widths", "one width"])
@pytest.mark.parametrize("embeds_target_first", [False, True])
@pytest.mark.parametrize("shares_words", [False, True])
def test_tokens_are_the_source_and_loss_tokens_the_target(shares_words, embeds_target_first, longest_target):
    batch = rows(12, 5, 3), rows(4, longest_target, 6)
    expected = (3, 20, 16, 3 + longest_target - 1 + 5, None)
    assert counts(Translator(shares_words, embeds_target_first), translate, batch) == expected


class WritesStepByStep(Translator):
    def forward(self, x, y):
        state, logits = self.reads(self.first(x))[1], []
        for column in y.split(1, dim=1):
            written, state = self.writes(self.second(column), state)
            logits.append(self.out(written))
        return torch.cat(logits, 1)


def test_sides_that_have_one_shape_by_chance():
    batches = [(rows(12, 5, 3), rows(4, 9, 6)), *[(rows(12, 5, 3), rows(4, 13, 6))] * 5]
    assert fit(Module(WritesStepByStep(), translate), batches).summary.totals["tokens"] == 6 * 20


@pytest.mark.parametrize("answer", [9, 13], ids=["two widths", "one width"])
def test_a_prompt_that_is_joined_to_its_answer_is_no_source(answer):
    assert counts(ReadsBothAsOneRow(), translate, (ints(3, 12), ints(3, answer)))[1] == 3 * (12 + answer - 1)


def test_features_of_the_same_positions_are_no_source():
    assert counts(AddsFeatures(), translate, (ints(3, 12), ints(3, 13)))[1:4] == (36, 0, 36)


def test_a_prompt_that_is_kept_as_a_cache_is_no_source():
    def step(net, batch):
        prompt, answer = batch
        cache = net.model(prompt, past_key_values=T.DynamicCache(), use_cache=True).past_key_values
        return net(answer, past_key_values=cache, labels=answer).loss

    assert counts(llama(), step, (ints(4, 9), ints(4, 6)))[1:4] == (60, 0, 20)


def test_a_text_with_a_loss_of_its_own_is_no_source():
    def step(net, batch):
        pooled = net.bert(batch["query_input_ids"])[0][:, 0]
        return F.mse_loss(pooled, pooled.detach() + 1) + net(batch["input_ids"], labels=batch["input_ids"]).loss

    config = T.BertConfig(
        vocab_size=100, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    batch = {"query_input_ids": ints(4, 9), "input_ids": ints(4, 6)}
    assert counts(T.BertForMaskedLM(config), step, batch)[1:4] == (60, 0, 24)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_token_types_that_share_the_table_of_words(is_frozen):
    net = T.GPT2LMHeadModel(T.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=100))
    net.transformer.wte.requires_grad_(not is_frozen)
    batch = {**padded([12, 5, 3]), "token_type_ids": torch.randint(98, 100, (3, 12))}
    assert counts(net, lambda net, batch: net(**batch).loss, batch) == (3, 20, 16, 17, None)


def test_a_source_that_is_more_like_the_labels_than_the_decoders_ids_are():
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    net = T.MBartForConditionalGeneration(T.MBartConfig(vocab_size=100, d_model=8, **sizes))
    assert counts(net, lambda net, batch: net(**batch).loss, padded([12, 5, 3])) == (3, 20, 16, 20, None)


def test_embeddings_of_a_tokens_place_in_a_page():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    net = T.MarkupLMModel(T.MarkupLMConfig(vocab_size=100, max_depth=2, **sizes))
    batch = {"input_ids": (ids := rows(12, 5, 3)), "attention_mask": (ids != 0).long()}
    assert counts(net, lambda net, batch: net(**batch)[0].square().sum(), batch) == (3, 20, 16, None, None)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_features_beside_the_words_of_a_model_whose_head_is_named_decoder(is_frozen):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    net = T.RoCBertForMaskedLM(T.RoCBertConfig(vocab_size=100, shape_vocab_size=9, pronunciation_vocab_size=9, **sizes))
    net.roc_bert.embeddings.requires_grad_(not is_frozen)
    batch = {"input_ids": (ids := rows(12, 5, 3)), "labels": ids.masked_fill(ids == 0, -100)}
    assert counts(net, lambda net, batch: net(**batch).loss, batch) == (3, 20, 16, 20, None)


def test_tones_beside_phonemes_whose_sound_is_many_times_as_long():
    class Speaks(Translator):
        def forward(self, x, y):
            text = self.reads(self.first(x) + self.second(y))[0]
            return self.writes(text.repeat_interleave(3, 1))[0].sum()

    assert counts(Speaks(), lambda net, batch: net(*batch), (ints(3, 12), ints(3, 12)))[1] == 36


class ScoresEachAlignment(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (nn.Sequential(nn.Embedding(100, 8), nn.GRU(8, 8, batch_first=True)) for _ in "ab")
        self.out = nn.Linear(8, 100)

    def forward(self, x, y):
        source = self.encoder(x)[0]
        return self.out(self.decoder(y)[0][:, :, None] + source[:, None])


def test_a_head_for_each_alignment_with_the_source_gives_no_loss_tokens_and_a_message():
    def step(net, batch):
        source, target = batch
        picked = target[:, 1:, None, None].expand(-1, -1, source.shape[1], 1)
        return -net(source, target[:, :-1]).log_softmax(-1).gather(-1, picked).logsumexp(2).sum()

    run = fit(Module(ScoresEachAlignment(), step), [(rows(12, 5, 3), rows(4, 9, 6))] * 3)
    assert run.summary.totals["loss_tokens"] is None
    assert len(run.warnings) == 1 and "Loss tokens are not counted" in run.warnings[0]


def test_a_decoder_that_also_predicts_further_ahead_scores_each_label_once():
    sizes = {"hidden_size": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": 100, "ngram": 2}
    layers = {f"num_{side}_{kind}": 2 for side in ("encoder", "decoder") for kind in ("layers", "attention_heads")}
    net = T.ProphetNetForConditionalGeneration(T.ProphetNetConfig(**sizes, **layers))
    batch = padded([12, 5, 3]) | {"labels": padded([4, 9, 6])["labels"]}
    assert counts(net, lambda net, batch: net(**batch, use_cache=False).loss, batch) == (3, 20, 16, 19, None)
