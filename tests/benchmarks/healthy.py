"""Trains healthy models of a sensible size for one CPU core, and shows what we would say of them.

python -m tests.benchmarks.healthy [MODEL ...] [--show]
"""

import argparse
import logging
import warnings

import torch
import transformers as T

from lightning_throughput.profiling.records import HOST, MEMORY_BOUND
from tests.helpers import Module, fit

STEPS = 16
BODY = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**BODY, "vocab_size": 1024}


def text(rows=8, width=128):
    ids = torch.randint(3, 1024, (rows, width))
    return {"input_ids": ids, "labels": ids}


def images(rows, side):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.zeros(rows, dtype=torch.long)}


def speech():
    return {"input_features": torch.randn(4, 80, 256), "labels": text(4, 64)["labels"]}


def sound():
    return {"input_values": torch.randn(4, 16_000), "labels": torch.zeros(4, dtype=torch.long)}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 1024}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = T.WhisperConfig(vocab_size=1024, d_model=256, max_source_positions=128, **sides, **ids)
    return T.WhisperForConditionalGeneration(config)


def t5():
    config = T.T5Config(vocab_size=1024, d_model=256, d_ff=1024, num_layers=1, num_heads=4, decoder_start_token_id=0)
    return T.T5ForConditionalGeneration(config)


def wav2vec2():
    config = T.Wav2Vec2Config(**BODY, conv_dim=[128] * 7, layerdrop=0.0, mask_time_prob=0.0)
    return T.Wav2Vec2ForSequenceClassification(config)


MODELS = {
    "llama": lambda: (T.LlamaForCausalLM(T.LlamaConfig(**TEXT)), text()),
    "gpt2": lambda: (T.GPT2LMHeadModel(T.GPT2Config(vocab_size=1024, n_embd=256, n_layer=2, n_head=4)), text()),
    "mixtral": lambda: (
        T.MixtralForCausalLM(T.MixtralConfig(**TEXT, num_key_value_heads=4, num_local_experts=4)),
        text(),
    ),
    "bert": lambda: (T.BertForMaskedLM(T.BertConfig(**TEXT)), text()),
    "t5": lambda: (t5(), text(4)),
    "vit": lambda: (T.ViTForImageClassification(T.ViTConfig(**BODY, image_size=128)), images(16, 128)),
    "resnet": lambda: (
        T.ResNetForImageClassification(T.ResNetConfig(hidden_sizes=[128, 256], depths=[2, 2])),
        images(16, 96),
    ),
    "convnext": lambda: (
        T.ConvNextForImageClassification(T.ConvNextConfig(num_stages=2, hidden_sizes=[96, 192], depths=[1, 2])),
        images(8, 64),
    ),
    "whisper": lambda: (whisper(), speech()),
    "wav2vec2": lambda: (wav2vec2(), sound()),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--show", action="store_true", help="print each summary")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Model | MFU | Memory-bound | Host | Findings | Verdict |\n" + "|---" * 6 + "|")
    for name in options.models or MODELS:
        torch.manual_seed(0)
        net, batch = MODELS[name]()
        module = Module(
            net, lambda net, batch: net(**batch).loss, lambda module: torch.optim.AdamW(module.parameters())
        )
        summary = fit(module, [batch] * STEPS, {"log_every_n_steps": 50}, peak_flops="measure").summary
        shares = [summary.rates["throughput/device/mfu"], *map(summary.compute.get, (MEMORY_BOUND, HOST))]
        cells = [name, *("absent" if share is None else f"{share:.0%}" for share in shares)]
        cells += [", ".join(finding.cause for finding in summary.findings) or "none", summary.verdict]
        print("| " + " | ".join(cells) + " |", flush=True)
        if options.show:
            print(summary)


if __name__ == "__main__":
    main()
