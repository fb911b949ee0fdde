import inspect
import random
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as T
from lightning.pytorch.utilities import CombinedLoader
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_throughput import BatchCounts
from tests.helpers import Batches, Module, fit, packed, padded
from tests.models import llama, lm_loss

PAD = padded([8, 5], prompt=3)
IDS, MASK, LABELS = PAD.values()
CAUSAL = torch.ones(8, 8).tril().bool()
Fields = namedtuple("Fields", "input_ids attention_mask labels")


@dataclass
class Example:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor
    source: str = "web"


def counts(batches, module=None, **options):
    """Samples, tokens, padding, loss tokens and frames; then the warnings."""
    run = fit(module or Module(), batches, **options)
    return tuple(run.summary.totals.get(name) for name in BatchCounts._fields), run.warnings


def ints(*shape):
    return torch.randint(2, 100, shape)


def floats(*shape):
    return torch.zeros(shape)


def renamed(batch, pattern):
    return {pattern.format(key): value for key, value in batch.items()}


SQUARE = CAUSAL & MASK.bool()[:, None, None, :]
BLOCKS = torch.block_diag(CAUSAL[:3, :3], CAUSAL[:5, :5])[None, None]
LAYOUTS = {
    "dict": (PAD, (2, 13, 3, 7, None)),
    "no prompt mask": (padded([8, 5]), (2, 13, 3, 11, None)),
    "left padding": (padded([8, 5], left=True), (2, 13, 3, 12, None)),
    "all ignored": (padded([8, 5], prompt=8), (2, 13, 3, 0, None)),
    "BatchEncoding": (T.BatchEncoding(PAD), (2, 13, 3, 7, None)),
    "dataclass": (Example(**PAD), (2, 13, 3, 7, None)),
    "named tuple": (Fields(**PAD), (2, 13, 3, 7, None)),
    "object": (SimpleNamespace(**PAD), (2, 13, 3, 7, None)),
    "nested": ({"text": PAD, "meta": {"url": ["a", "b"], "epoch": 3, "ids": ints(2)}}, (2, 13, 3, 7, None)),
    "encoding and labels": ({"x": {"input_ids": IDS, "attention_mask": MASK}, "labels": LABELS}, (2, 13, 3, 7, None)),
    "triple": ([IDS, MASK, LABELS], (2, 13, 3, 7, None)),
    "triple with classes": ([IDS, MASK, ints(2)], (2, 13, 3, None, None)),
    "triple with a padding mask": ([IDS, MASK == 0, LABELS], (2, 13, 3, 7, None)),
    "triple with the mask last": ([IDS, ints(2), MASK], (2, 13, 3, None, None)),
    "numpy": ({key: value.numpy() for key, value in PAD.items()}, (2, 13, 3, 7, None)),
    "bool mask": ({**PAD, "attention_mask": MASK.bool()}, (2, 13, 3, 7, None)),
    "bf16 mask": ({**PAD, "attention_mask": MASK.bfloat16()}, (2, 13, 3, 7, None)),
    "additive mask": ({**PAD, "attention_mask": MASK.log()}, (2, 13, 3, 7, None)),
    "4-D mask": ({**PAD, "attention_mask": SQUARE}, (2, 13, 3, 7, None)),
    "4-D additive mask": ({**PAD, "attention_mask": SQUARE.float().log()}, (2, 13, 3, 7, None)),
    "4-D key mask": ({**PAD, "attention_mask": MASK[:, None, None, :].log()}, (2, 13, 3, 7, None)),
    "padding mask": ({"tokens": IDS, "padding_mask": MASK == 0}, (2, 13, 3, None, None)),
    "lengths": ({"input_ids": IDS, "lengths": torch.tensor([8, 5])}, (2, 13, 3, None, None)),
    "embedded": ({"inputs_embeds": floats(2, 8, 4), "attention_mask": MASK}, (2, 13, 3, None, None)),
    "shift_labels": ({"input_ids": IDS, "shift_labels": IDS}, (2, 16, 0, 16, None)),
    "loss mask": ({"tokens": IDS, "labels": IDS + 1, "loss_mask": MASK.float()}, (2, 13, 3, 13, None)),
    "token pair": ((ints(2, 8), ints(2, 8)), (2, 16, 0, 16, None)),
    "class labels": ({**PAD, "labels": ints(2)}, (2, 13, 3, None, None)),
    "multi-hot labels": ({**PAD, "labels": torch.eye(2, 5).long()}, (2, 13, 3, None, None)),
    "multiple choice": ({"input_ids": ints(2, 4, 8), "labels": ints(2)}, (2, 64, 0, None, None)),
    "preference pair": (renamed(PAD, "chosen_{}") | renamed(padded([4, 3]), "rejected_{}"), (2, 20, 4, 12, None)),
    "pair by suffix": (renamed(PAD, "{}_chosen") | renamed(padded([4, 3]), "{}_rejected"), (2, 20, 4, 12, None)),
    "nested pair": ({"chosen": PAD, "rejected": padded([4, 3])}, (2, 20, 4, 12, None)),
    "packed": (packed([3, 5], [2, 2, 4]), (5, 16, 0, 11, None)),
    "plain positions": ({**PAD, "position_ids": (MASK.cumsum(1) - 1) * MASK}, (2, 13, 3, 7, None)),
    "cu_seqlens": ({"input_ids": ints(8), "cu_seqlens": torch.tensor([0, 3, 7, 8])}, (3, 8, 0, None, None)),
    "numbered mask": (
        {"input_ids": ints(1, 6), "attention_mask": torch.tensor([[1, 1, 2, 3, 3, 0]])},
        (3, 5, 1, None, None),
    ),
    "block mask": ({"input_ids": ints(1, 8), "attention_mask": BLOCKS}, (2, 8, 0, None, None)),
    "ragged ids": ({"input_ids": [ints(3), ints(5), ints(4)]}, (3, 12, 0, None, None)),
    "jagged ids": (
        {"input_ids": torch.nested.nested_tensor([ints(3), ints(5)], layout=torch.jagged)},
        (2, 8, 0, None, None),
    ),
    "packed sequence": ((pack_sequence([floats(5, 2), floats(3, 2)]), ints(2)), (2, None, None, None, None)),
    "images": ((floats(4, 3, 8, 8), ints(4)), (4, None, None, None, None)),
    "segmentation": ({"pixel_values": floats(4, 3, 8, 8), "labels": ints(4, 8, 8)}, (4, None, None, None, None)),
    "image list": ([floats(3, 8, 9), floats(3, 7, 6)], (2, None, None, None, None)),
    "equal image list": ([floats(3, 8, 8), floats(3, 8, 8)], (2, None, None, None, None)),
    "detection": (
        ([floats(3, 8, 9), floats(3, 7, 6)], [{"boxes": floats(n, 4), "labels": ints(n)} for n in (5, 1)]),
        (2, None, None, None, None),
    ),
    "boxes in one tensor": ((floats(4, 3, 8, 8), floats(11, 6)), (4, None, None, None, None)),
    "two views": (([floats(4, 3, 8, 8), floats(4, 3, 8, 8)], ints(4)), (4, None, None, None, None)),
    "table": ({"categorical": ints(6, 3), "continuous": floats(6, 2), "y": ints(6)}, (6, None, None, None, None)),
    "graphs": (SimpleNamespace(x=floats(7, 4), edge_index=ints(2, 9), num_graphs=2), (2, None, None, None, None)),
    "graph dict": (
        {"x": floats(7, 4), "edge_index": ints(2, 9), "batch": torch.tensor([0, 0, 0, 1, 1, 1, 1])},
        (2, None, None, None, None),
    ),
    "audio": (
        {"input_values": floats(2, 400), "attention_mask": torch.ones(2, 400).long(), "labels": LABELS},
        (2, None, None, 7, None),
    ),
    "strings": ({"text": ["a", "b", "c"]}, (3, None, None, None, None)),
    "video T C H W": (floats(2, 8, 3, 16, 16), (2, None, None, None, 16)),
    "video C T H W": ((floats(2, 3, 8, 16, 16), ints(2)), (2, None, None, None, 16)),
    "video T H W C": ({"video": floats(2, 8, 16, 16, 3).byte()}, (2, None, None, None, 16)),
    "grey video": ({"video": floats(2, 1, 8, 16, 16)}, (2, None, None, None, 16)),
    "video list": ({"video": [floats(5, 3, 8, 8), floats(7, 3, 8, 8)]}, (2, None, None, None, 12)),
    "unnamed clips": ([floats(n, 3, 8, 8) for n in (5, 6, 7)], (3, None, None, None, None)),
    "skeletons": ({"joints": [floats(n, 17, 2) for n in (9, 12)]}, (2, None, None, None, None)),
    "tiled stills": ({**PAD, "pixel_values": floats(2, 5, 3, 8, 8), "image_sizes": ints(2, 2)}, (2, 13, 3, 7, None)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    batch, expected = LAYOUTS[name]
    assert counts([batch]) == (expected, [])


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_when_many_batches_are_read_at_once(name):
    batch, expected = LAYOUTS[name]
    nine_times = tuple(count and 9 * count for count in expected)
    assert counts([batch] * 9, log_every_n_steps=3) == (nine_times, [])


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_when_no_step_is_observed(name):
    batch, expected = LAYOUTS[name]
    assert counts([batch], flops=lambda batch: 1) == (expected, [])


@pytest.mark.parametrize(
    ("batch", "expected", "seen"),
    [
        ((ints(4, 8), ints(4)), (4, None, None, None, None), "int[4, 8]"),
        ((floats(9, 4, 2), ints(4)), (None, None, None, None, None), "float[9, 4, 2]"),
        ((floats(4, 3), floats(7, 3)), (None, None, None, None, None), "float[7, 3]"),
        ([ints(2, 8), ints(2, 8), ints(2)], (2, None, None, None, None), "int[2, 8]"),
    ],
)
def test_an_ambiguous_count_is_left_out_and_explained_once(batch, expected, seen):
    found, (message,) = counts([batch] * 3)
    assert found == tuple(value and 3 * value for value in expected)
    assert seen in message and "count=" in message


def test_a_model_with_a_vocabulary_settles_unnamed_ids():
    assert counts([(ints(4, 8), ints(4))], Module(llama())) == ((4, 32, 0, None, None), [])


def test_pad_token_id_marks_only_the_ends_of_a_row():
    ids = torch.tensor([[5, 0, 6, 7, 0, 0], [0, 0, 0, 8, 9, 4], [0, 0, 0, 0, 0, 0]])
    assert counts([{"input_ids": ids}], pad_token_id=0)[0] == (3, 7, 11, None, None)
    assert counts([{"input_ids": ids}] * 10, pad_token_id=0, log_every_n_steps=5)[0] == (30, 70, 110, None, None)


def test_an_ignore_index_that_is_a_token():
    assert counts([{**PAD, "labels": IDS}], ignore_index=0)[0] == (2, 13, 3, 11, None)


def test_a_last_batch_of_three_sequences_is_not_two_pictures():
    data = TensorDataset(floats(11, 6, 5), floats(11, 6, 5))
    assert counts(DataLoader(data, 3))[0][0] == 11
    assert counts([[floats(n, 6, 5), floats(n, 6, 5)] for n in (8, 3)])[0][0] == 11


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(100)}, unk_token="2"))
    return T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", mask_token="1")


FEATURES = [{"input_ids": list(range(10, 18))}, {"input_ids": list(range(20, 25))}]


def labelled(*labels):
    return [{**feature, "labels": row} for feature, row in zip(FEATURES, labels)]


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (lambda t: T.DataCollatorForLanguageModeling(t, mlm=False)(FEATURES), (2, 13, 3, 11)),
        (lambda t: T.DataCollatorWithPadding(t, pad_to_multiple_of=16)(labelled(0, 1)), (2, 13, 19, None)),
        (lambda t: T.DataCollatorForSeq2Seq(t)(labelled([5, 6, 7], [8])), (2, 13, 3, 4)),
        (lambda t: T.DataCollatorForTokenClassification(t)(labelled([1] * 8, [0] * 5)), (2, 13, 3, 13)),
        (lambda t: T.DataCollatorWithFlattening()(FEATURES), (2, 13, 0, 11)),
    ],
)
def test_transformers_collators(tokenizer, collate, expected):
    assert counts([collate(tokenizer)]) == ((*expected, None), [])


@pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_the_other_ways_in_which_transformers_marks_documents(option):
    if option not in inspect.signature(T.DataCollatorWithFlattening).parameters:
        pytest.skip(f"this transformers has no {option}")
    batch = T.DataCollatorWithFlattening(return_position_ids=False, **{option: True})(FEATURES)
    assert counts([batch]) == ((2, 13, 0, 11, None), [])


def test_masked_language_modelling_scores_the_first_column_too(tokenizer):
    batch = T.DataCollatorForLanguageModeling(tokenizer, mlm_probability=1.0)(FEATURES)
    assert counts([batch])[0] == (2, 13, 3, 13, None)


def test_a_combined_batch_that_cannot_be_split_has_no_counts_and_one_message():
    loaders = CombinedLoader({"a": Batches([padded([3, 3])] * 3), "b": Batches([padded([5])] * 3)})
    with mock.patch("lightning_throughput.integrations.lightning.loop._split", side_effect=ZeroDivisionError):
        run = fit(Module(), loaders)
    assert (run.summary.totals["batches"], run.summary.totals["samples"]) == (3, None)
    assert len(run.warnings) == 1 and "Counting" in run.warnings[0]


def test_combined_loaders_add_up_and_skip_what_has_run_out():
    loaders = {"text": Batches([PAD] * 3), "more": [Batches([floats(2, 8, 3, 4, 4)] * 2)]}
    assert counts(CombinedLoader(loaders, "max_size")) == ((10, 39, 9, 21, 32), [])


def test_a_none_batch_counts_nothing():
    run = fit(Module(), [PAD, None, PAD])
    assert run.log["seen/tokens"] == [13, 13, 26]


def test_a_step_may_pop_overwrite_and_mask_in_place():
    def step(net, batch):
        batch.pop("labels")[:, :3] = -100
        batch["attention_mask"] = None

    assert counts([padded([8, 5])], Module(step=step))[0] == (2, 13, 3, 7, None)


@pytest.mark.parametrize(("width", "array"), [(8, torch.as_tensor), (40_000, torch.as_tensor), (8, np.asarray)])
def test_a_loader_may_refill_one_buffer(width, array):
    batch, lengths = {key: array(value) for key, value in padded([width]).items()}, iter([8, 3, 5, 2, 7, 4, 1, 6])

    def refill():
        for key, value in padded([next(lengths)], width).items():
            np.asarray(batch[key])[:] = value.numpy()

    run = fit(Module(), Batches([batch] * 8, refill), {"log_every_n_steps": 4})
    assert (run.log["seen/tokens"], run.log["seen/loss_tokens"]) == ([18, 36], [14, 28])


def test_a_batch_that_cannot_be_copied_is_still_counted():
    class Uncopyable(torch.Tensor):
        def clone(self):
            raise NotImplementedError

    assert counts([{**PAD, "labels": LABELS.as_subclass(Uncopyable)}] * 3) == ((6, 39, 9, 21, None), [])


def test_no_batch_is_kept_until_the_log_step():
    held, alive = [], []

    class Fresh(Batches):
        def __iter__(self):
            return ({**padded([8, 5]), "pixel_values": floats(2, 3, 8, 8)} for _ in self.batches)

    def step(net, batch):
        alive.append(sum(tensor() is not None for tensor in held))
        held.extend(map(weakref.ref, batch.values()))

    fit(Module(step=step), Fresh(range(6)), {"log_every_n_steps": 50})
    assert alive == [0] * 6


def test_a_step_that_fetches_for_itself():
    class TwoAtOnce(Module):
        def training_step(self, dataloader_iter):
            return sum(self.net(next(dataloader_iter)[0]["input_ids"].float()).sum() for _ in range(2))

    run = fit(TwoAtOnce(torch.nn.Linear(8, 1, bias=False)), [padded([8, n]) for n in range(1, 9)])
    assert run.log["seen/tokens"] == [19, 42, 69, 100]
    assert run.log["seen/flops"][-1] == 8 * 2 * (2 * 2 * 8)


def test_count_replaces_automatic_counting():
    def count(batch):
        return BatchCounts(np.int64(3), tokens=batch["attention_mask"].sum(), frames=4)

    assert counts([PAD] * 2, count=count) == ((6, 26, None, None, 8), [])


@pytest.mark.parametrize("seed", range(4))
def test_random_padding_and_packing_match_a_plain_recount(seed):
    rng = random.Random(seed)
    batches, expected = [], np.zeros(4, int)
    for _ in range(20):
        lengths = [rng.randint(1, 12) for _ in range(rng.randint(1, 5))]
        if rng.random() < 0.5:
            batches.append(packed(lengths))
            expected += len(lengths), sum(lengths), 0, sum(lengths) - len(lengths)
        else:
            prompt = rng.randint(0, 4)
            batches.append(padded(lengths, 12, prompt))
            expected += (
                len(lengths),
                sum(lengths),
                12 * len(lengths) - sum(lengths),
                sum(max(n - max(prompt, 1), 0) for n in lengths),
            )
    assert counts(batches)[0][:4] == tuple(expected)


@pytest.mark.parametrize(("seed", "log_every"), [(0, 2), (1, 7), (2, 30), (3, 150)])
def test_batches_of_one_shape_are_each_judged_by_their_own_values(seed, log_every):
    """The usual shape changes half-way, and others come in between."""
    rng = random.Random(seed)
    batches, expected = [], []
    for step in range(300):
        width = rng.randint(6, 9) if rng.random() < 0.1 else 12 if step < 150 else 10
        lengths, prompt = [rng.randint(2, width) for _ in range(3)], rng.randint(0, 1)
        batch, samples, scored = padded(lengths, width, prompt), 3, sum(lengths) - 3
        if rng.random() < 0.2:  # the mask numbers a second document
            batch["attention_mask"][0, 1 : lengths[0]] = 2
            samples += 1
        if prompt == 0 and rng.random() < 0.2:  # labels that do not copy the ids are scored in the first column too
            batch["labels"][0, 0] += 1
            scored += 3
        batches.append(batch)
        expected.append((samples, sum(lengths), scored))
    run = fit(Module(), batches, log_every_n_steps=log_every)
    so_far = np.cumsum(expected, 0)[[*range(log_every - 1, 299, log_every), 299]]
    assert [run.log[f"seen/{name}"] for name in ("samples", "tokens", "loss_tokens")] == so_far.T.tolist()


@pytest.mark.parametrize("log_every", [1, 7])
def test_batches_of_one_shape_keep_their_own_values_until_they_are_read(log_every):
    lengths = [(12, 2 + step % 9) for step in range(40)]
    batches = [padded(rows) for rows in lengths]
    for batch in batches[::5]:
        batch["attention_mask"] = batch["attention_mask"].bool()
    totals = fit(Module(llama(), lm_loss), batches, {"log_every_n_steps": log_every}).summary.totals
    tokens = sum(map(sum, lengths))
    assert (totals["tokens"], totals["loss_tokens"]) == (tokens, tokens - 2 * 40)
