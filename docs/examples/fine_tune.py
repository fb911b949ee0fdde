"""A padded fine-tune with a slow loader, and its two fixes. docs/tuning.md walks through it."""

import argparse
import time

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset

from lightning_throughput import LengthAwareSampler, ThroughputMFUCallback
from lightning_throughput.demo import LanguageModel, collate, docstring_examples, encode_bytes, small_llama


class RemoteExamples(Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        time.sleep(0.012)  # stands in for a read from network storage
        return self.examples[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the run's folder under lightning_logs")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--by-length", action="store_true")
    parser.add_argument("--samples", type=int, default=640)
    options = parser.parse_args()

    L.seed_everything(0)
    torch.set_num_threads(1)  # leaves a core for the loader
    examples = docstring_examples(encode_bytes, seq_len=384)[: options.samples]
    sampler = LengthAwareSampler([len(ids) for ids, _ in examples], batch_size=8) if options.by_length else None
    loader = DataLoader(
        RemoteExamples(examples),
        batch_size=8,
        shuffle=sampler is None,
        sampler=sampler,
        num_workers=options.workers,
        collate_fn=collate,
    )
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=8,
        enable_checkpointing=False,
        logger=CSVLogger("lightning_logs", options.name, version=0),
        callbacks=[ThroughputMFUCallback(peak_flops="measure")],
    )
    trainer.fit(LanguageModel(small_llama(width=128, layers=2), learning_rate=1e-3), loader)


if __name__ == "__main__":
    main()
