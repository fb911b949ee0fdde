"""Runs litgpt's own pre-training and LoRA scripts with a `Monitor` added, and compares its totals with a hand count.

python -m tests.benchmarks.litgpt_scripts [pretrain] [lora]

It needs litgpt, and a C++ compiler for pre-training, which compiles its model. Nothing is downloaded: the model is a
tiny Llama, and the data are made up. It exits with 1 if a total differs or a message is given.
"""

import argparse
import contextlib
import inspect
import io
import json
import math
import random
import sys
import tempfile
import types
from pathlib import Path

import litgpt.finetune.lora
import litgpt.pretrain
import tokenizers
import torch
from litgpt import GPT, Config
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule, get_sft_collate_fn
from litgpt.prompts import Default
from litgpt.utils import save_config
from torch.utils.data import DataLoader

from lightning_throughput import RunSummary

WIDTH, INNER, HEADS, LAYERS, VOCAB, CONTEXT, RANK = 32, 64, 4, 2, 128, 32, 4
MICRO_BATCH, ACCUMULATION, STEPS = 2, 2, 12
ROWS = MICRO_BATCH * ACCUMULATION * STEPS
CONFIG = {
    "name": "tiny",
    "block_size": CONTEXT,
    "padded_vocab_size": VOCAB,
    "vocab_size": VOCAB,
    "n_layer": LAYERS,
    "n_head": HEADS,
    "n_embd": WIDTH,
    "intermediate_size": INNER,
    "mlp_class_name": "LLaMAMLP",
    "norm_class_name": "RMSNorm",
    "parallel_residual": False,
    "rotary_percentage": 1.0,
    "bias": False,
}

QKV = 3 * WIDTH * WIDTH
WEIGHTS = LAYERS * (QKV + WIDTH * WIDTH + 3 * WIDTH * INNER) + WIDTH * VOCAB
PAIR = 3 * 2 * 2 * WIDTH * LAYERS  # forward and backward, of the scores and of the weighted sum


def with_monitor(script, call_of_fit):
    """The script's source with two lines added ahead of its call of `fit`, which is indented under them."""
    before, after = inspect.getsource(script).split(f"\n    {call_of_fit}\n")
    arguments, rest = after.split("\n    )\n", 1)
    source = (
        f"{before}\n"
        "    with Monitor(model, optimizer, log=fabric.log_dict, peak_flops=1e11) as monitor:\n"
        "        train_dataloader = monitor.track(train_dataloader)\n"
        f"        {call_of_fit}\n{arguments}\n        )\n{rest}"
    )
    module = types.ModuleType(script.__name__)
    module.__file__ = script.__file__
    exec(compile(f"{source}\nfrom lightning_throughput import Monitor", script.__file__, "exec"), vars(module))
    module.save_hyperparameters = lambda *_: None  # it would parse our command line as litgpt's
    return module


class Rows(DataModule):
    prompt_style = Default()

    def __init__(self, rows, collate=None):
        super().__init__()
        self.rows, self.collate = rows, collate
        self.test_dataset = types.SimpleNamespace(data=[{"instruction": "w5"}])  # for the sample that it generates

    def train_dataloader(self):
        return DataLoader(self.rows, MICRO_BATCH, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.rows[:4], MICRO_BATCH, collate_fn=self.collate)


def causal_pairs(length):
    return length * (length + 1) // 2


def pretrain(folder):
    tokens = ROWS * CONTEXT
    with_monitor(litgpt.pretrain, "fit(").setup(
        "tiny",
        Config(**CONFIG),
        out_dir=folder / "out",
        precision="32-true",
        data=Rows(list(torch.randint(1, VOCAB, (20, CONTEXT + 1)))),  # which it cycles through
        train=TrainArgs(
            save_interval=5,
            global_batch_size=MICRO_BATCH * ACCUMULATION,
            micro_batch_size=MICRO_BATCH,
            max_tokens=tokens,
            max_norm=1.0,
            lr_warmup_steps=2,
        ),
        eval=EvalArgs(interval=4, max_iters=2),
        devices=1,
        logger_name="csv",
    )
    flops = 6 * WEIGHTS * tokens + PAIR * ROWS * causal_pairs(CONTEXT)
    return {"samples": ROWS, "tokens": tokens, "padding_tokens": 0, "loss_tokens": tokens, "flops": flops}


def make_checkpoint(folder):
    folder.mkdir()
    config = Config(**CONFIG)
    save_config(config, folder)
    torch.save(GPT(config).state_dict(), folder / "lit_model.pth")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w1"))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "", "eos_token": "w2"}))
    return folder


def lora(folder):
    """Adapters on queries and values, as by default. Rows are padded to the longest of their batch, with no mask."""
    prompt, generator = 3, random.Random(0)
    lengths = [generator.randint(6, CONTEXT) for _ in range(ROWS)]
    rows = []
    for length in lengths:
        ids = torch.randint(3, VOCAB, (length,))
        counts = {"raw": length, "raw_plus_prompt_template": length}
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, -100)})
        rows[-1]["token_counts"] = counts
    script = with_monitor(litgpt.finetune.lora, "token_counts = fit(")
    script.merge_lora = lambda **_: None  # it runs after training, and reads the hyperparameters
    script.setup(
        make_checkpoint(folder / "checkpoint"),
        out_dir=folder / "out",
        precision="32-true",
        lora_r=RANK,
        data=Rows(rows, get_sft_collate_fn()),
        train=TrainArgs(
            save_interval=5,
            global_batch_size=MICRO_BATCH * ACCUMULATION,
            micro_batch_size=MICRO_BATCH,
            epochs=1,
            lr_warmup_steps=2,
        ),
        eval=EvalArgs(interval=4, max_iters=2, max_new_tokens=4),
    )
    widths = [max(lengths[i : i + MICRO_BATCH]) for i in range(0, ROWS, MICRO_BATCH)]
    positions = MICRO_BATCH * sum(widths)
    # A frozen weight costs 2 FLOPs each way, and an adapter's 6 in all. The first layer's input needs no gradient.
    down, up = 2 * RANK * WIDTH, 2 * RANK * WIDTH
    per_position = 4 * WEIGHTS - 2 * QKV + 6 * LAYERS * (down + up) - 2 * down
    return {
        "samples": ROWS,
        "tokens": sum(lengths),
        "padding_tokens": positions - sum(lengths),
        "loss_tokens": sum(lengths) - prompt * ROWS,
        "flops": per_position * positions + PAIR * MICRO_BATCH * sum(map(causal_pairs, widths)),
    }


SCRIPTS = {"pretrain": pretrain, "lora": lora}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(SCRIPTS), help=" or ".join(SCRIPTS))
    all_match = True
    print("| Script | Total | Counted | By hand |\n|---|---|---|---|")
    for name in parser.parse_args().scripts:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()):
                expected = {"batches": STEPS, **SCRIPTS[name](Path(folder))}
            summary = RunSummary.load(f"{folder}/out/logs")
        all_match &= not summary.notes  # they have been shown as warnings
        for unit, by_hand in expected.items():
            counted = summary.totals.get(unit)
            matches = counted is not None and math.isclose(counted, by_hand, rel_tol=0.01 if unit == "flops" else 0)
            all_match &= matches
            print(f"| {name} | {unit} | {counted} | {by_hand}{'' if matches else ' (differs)'} |")
    sys.exit(not all_match)


if __name__ == "__main__":
    main()
