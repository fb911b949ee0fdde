"""`lightning-throughput demo`: fine-tunes a language model to write Python's own docstrings."""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import lightning.pytorch as L
import torch
import transformers
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_throughput import ThroughputMFUCallback

_MODULES = (
    "argparse ast asyncio calendar codecs collections configparser datetime decimal difflib doctest enum fractions "
    "functools gzip heapq inspect io ipaddress itertools json logging math os pathlib pickle random re shutil socket "
    "statistics string subprocess tarfile tempfile textwrap threading typing unittest zipfile"
)
Example = tuple[list[int], list[int]]  # input ids and labels


class LanguageModel(L.LightningModule):
    def __init__(self, model: torch.nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = model.train(), learning_rate

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate, fused=True)


class NarrowBar(TQDMProgressBar):
    """Without the epoch, the version and the steps a second, the figures fit in 80 columns."""

    BAR_FORMAT = "{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"

    def get_metrics(self, trainer: L.Trainer, pl_module: L.LightningModule) -> dict[str, Any]:
        return {key: value for key, value in super().get_metrics(trainer, pl_module).items() if key != "v_num"}


def docstring_examples(encode: Callable[[str], list[int]], seq_len: int) -> list[Example]:
    """Text of uneven length, whose prompt is masked from the loss."""
    examples = {}
    for module in _MODULES.split():
        for name, member in inspect.getmembers(import_module(module), inspect.isroutine):
            if not name.startswith("_") and (docstring := inspect.getdoc(member)):
                prompt, answer = encode(f"{module}.{name}:\n")[: seq_len // 2], encode(docstring)
                examples[docstring] = (prompt + answer)[:seq_len], ([-100] * len(prompt) + answer)[:seq_len]
    return list(examples.values())


def full_rows(examples: list[Example], seq_len: int, rows: int) -> list[Example]:
    ids, labels = ([token for example in examples for token in example[side]] for side in (0, 1))
    places = [[(row * seq_len + column) % len(ids) for column in range(seq_len)] for row in range(rows)]
    return [([ids[i] for i in row], [labels[i] for i in row]) for row in places]


def collate(examples: list[Example]) -> dict[str, torch.Tensor]:
    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": padded([ids for ids, _ in examples], 0),
        "attention_mask": padded([[1] * len(ids) for ids, _ in examples], 0),
        "labels": padded([labels for _, labels in examples], -100),
    }


def encode_bytes(text: str) -> list[int]:
    return list(text.encode())


def small_llama(width: int, layers: int) -> torch.nn.Module:
    """It reads bytes, and so needs no tokenizer."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    return transformers.LlamaForCausalLM(config)


def _pretrained(name: str) -> tuple[Any, Callable[[str], list[int]]]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    except Exception as error:
        sys.exit(f"lightning-throughput: {name} cannot be loaded as a causal language model: {error}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if tokenizer.encode("some words", add_special_tokens=False) and len(tokenizer) > 16:
            return model, lambda text: tokenizer.encode(text, add_special_tokens=False)
    except Exception as error:
        logging.getLogger(__name__).debug("No tokenizer: %r", error)
    print(f"{name} has no tokenizer, so it reads bytes.")
    return model, lambda text: [byte % model.get_input_embeddings().num_embeddings for byte in text.encode()]


def run_demo(
    name: str | None,
    devices: int,
    steps: int | None,
    batch_size: int | None,
    seq_len: int | None,
    benchmark: int | None,
) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="lightning[.]")
    gpus = torch.cuda.device_count()
    if 0 < gpus < devices:
        sys.exit(f"lightning-throughput: --devices is {devices}, but this machine's GPUs number {gpus}")

    L.seed_everything(0, verbose=False)
    roomy = gpus and torch.cuda.get_device_properties(0).total_memory > 30e9
    model, encode = _pretrained(name) if name else (small_llama(*((1024, 12) if gpus else (128, 2))), encode_bytes)
    longest = getattr(model.config, "max_position_embeddings", None) if name else None
    if longest and seq_len and seq_len > longest:
        sys.exit(f"lightning-throughput: --seq-len is {seq_len}, but {name} takes at most {longest} tokens")
    seq_len = max(seq_len or min(1024 if gpus else 128 if name else 384, longest or sys.maxsize), 2)
    batch_size = batch_size or (16 if roomy else 4 if gpus or name else 8)
    steps = steps or (20 if name and not gpus else 100 if gpus else 60)
    examples = docstring_examples(encode, seq_len)
    if benchmark:
        examples, steps = full_rows(examples, seq_len, batch_size * devices * (benchmark + 3)), benchmark + 100
    else:
        examples *= steps * batch_size * devices // len(examples) + 1

    # Ranks other than the first start later, in processes of their own, and must not pick the next folder.
    version = os.environ.setdefault("LIGHTNING_THROUGHPUT_DEMO_VERSION", str(CSVLogger(".").version))
    loggers = [
        TensorBoardLogger(".", version=int(version), default_hp_metric=False),
        CSVLogger(".", version=int(version)),
    ]
    bf16 = gpus and torch.cuda.is_bf16_supported(including_emulation=False)
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=devices,
        precision="bf16-mixed" if bf16 else "16-mixed" if gpus else "32-true",
        max_epochs=1,
        limit_train_batches=steps,
        log_every_n_steps=5,
        logger=loggers,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[
            ThroughputMFUCallback(peak_flops=None if gpus else "measure", benchmark_steps=benchmark),
            NarrowBar(),
        ],
    )
    if trainer.is_global_zero and not gpus:
        print('A CPU has no rated peak, so the demo passes peak_flops="measure".')
    loader: Any = DataLoader(examples, batch_size, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]
    trainer.fit(LanguageModel(model, 5e-5 if name else 1e-3), loader)
    if trainer.is_global_zero:
        print(f"Logs are in lightning_logs/version_{version}. For the curves: tensorboard --logdir lightning_logs")
