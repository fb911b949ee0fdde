"""`TransformersCallback`, with default arguments, in TRL's own trainers on small made-up data.

python -m tests.benchmarks.trl_trainers [case ...]

It needs an environment of its own: pip install . trl

A second run with the same seeds and no callback gives the independent counts: the masks that the model's body is called
with, the positions of its output that get a gradient, and torch's own count of FLOPs.
"""

import contextlib
import importlib
import os
import random
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import datasets
import transformers as T
from tokenizers import Tokenizer, models, pre_tokenizers

from lightning_throughput import TransformersCallback
from tests.benchmarks.table import print_table
from tests.reference import flop_counter

EXAMPLES = 80
SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
WORDS = [f"w{number}" for number in range(97)]
ONLINE = {"num_generations": 2, "max_completion_length": 8, "beta": 0.0}


class Case(NamedTuple):
    trainer: str
    columns: tuple[str, ...]
    arguments: Any = None
    samples: int = EXAMPLES


COMPLETIONS, PAIRS = ("prompt", "completion"), ("prompt", "chosen", "rejected")
CASES = {
    "SFT": Case("SFT", COMPLETIONS),
    "SFT, without padding": Case("SFT", COMPLETIONS, {"padding_free": True, "max_length": None}),
    "DPO": Case("DPO", PAIRS),
    "CPO": Case("CPO", PAIRS),
    "Reward model": Case("Reward", PAIRS),
    "GRPO, accumulation 2": Case("GRPO", ("prompt",), {**ONLINE, "gradient_accumulation_steps": 2}, 2 * EXAMPLES),
    "RLOO": Case("RLOO", ("prompt",), ONLINE, 2 * EXAMPLES),
}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return T.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **SPECIAL)


def llama(kind=T.LlamaForCausalLM):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.LlamaConfig(vocab_size=100, pad_token_id=0, eos_token_id=1, num_labels=1, **sizes)
    return kind._from_config(config, attn_implementation="eager")


def text():
    return " " + " ".join(random.choices(WORDS, k=random.randint(3, 12)))


def build(case):
    T.set_seed(0)
    library = importlib.import_module("trl.experimental.cpo" if case.trainer == "CPO" else "trl")
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    arguments = getattr(library, f"{case.trainer}Config")(
        "out", per_device_train_batch_size=4, num_train_epochs=1, **quiet, **plain, **case.arguments or {}
    )
    more = {}
    if case.trainer == "DPO":
        more["ref_model"] = llama()
    if case.trainer in ("GRPO", "RLOO"):
        more["reward_funcs"] = lambda completions, **_: [random.random() for _ in completions]
    data = datasets.Dataset.from_list([{column: text() for column in case.columns} for _ in range(EXAMPLES)])
    model = llama(T.LlamaForSequenceClassification) if case.trainer == "Reward" else llama()
    return getattr(library, f"{case.trainer}Trainer")(
        model=model, args=arguments, train_dataset=data, processing_class=tokenizer(), **more
    )


def independent_counts(case):
    trainer, counts = build(case), Counter(samples=case.samples)

    def note_call(body, args, kwargs, output):
        hidden, mask = output[0], kwargs.get("attention_mask")
        if hidden.requires_grad:
            counts["tokens"] += hidden[..., 0].numel() if mask is None else int(mask.sum())
        if hidden.requires_grad and case.trainer != "Reward":
            hidden.register_hook(lambda gradient: counts.update(loss_tokens=int(gradient.any(-1).sum())))

    trainer.model.model.register_forward_hook(note_call, with_kwargs=True)
    with flop_counter() as counter:
        trainer.train()
    return counts, counter.get_total_flops()


def row(name):
    with contextlib.redirect_stdout(None):
        expected, flops = independent_counts(CASES[name])
        trainer = build(CASES[name])
        trainer.add_callback(callback := TransformersCallback(verbose=False, peak_flops=1e12))
        trainer.train()
    summary, cells = callback.summary, [name]
    for unit in ("samples", "tokens", "loss_tokens"):
        counted = summary.totals.get(unit, 0)
        cells.append(f"{counted:,}" if counted == expected[unit] else f"WRONG: {counted} for {expected[unit]}")
    with_recomputation = summary.rates["throughput/device/hfu"] / summary.rates["throughput/device/mfu"]
    ratio = summary.totals["flops"] * with_recomputation / flops
    return [*cells, f"{ratio:.4f}", str(summary.observed_steps), " ".join(summary.notes)]


if __name__ == "__main__":
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    datasets.disable_progress_bars()
    columns = ["Case", "Samples", "Tokens", "Loss tokens", "FLOPs over torch's", "Observed steps", "Messages"]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print_table(columns, CASES, row)
