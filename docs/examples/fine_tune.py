"""Fine-tunes a text classifier with three common faults, and a flag to fix each. docs/tuning.md walks through it."""

import argparse
import inspect
import time
from importlib import import_module

import lightning as L
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from lightning_throughput import LengthAwareSampler, ThroughputMFUCallback

MODULES = ["argparse", "asyncio", "inspect", "logging", "math", "os", "shutil", "statistics"]
LONGEST = 128  # tokens


class Docstrings(Dataset):
    """Each is labelled with the module that it comes from."""

    def __init__(self, encode, count):
        examples = {}
        for label, module in enumerate(MODULES):
            for _, function in inspect.getmembers(import_module(module), inspect.isroutine):
                if text := inspect.getdoc(function):
                    examples[text] = torch.tensor(encode(text)[:LONGEST]), label
        self.examples = list(examples.values())[:count]

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        time.sleep(0.03)  # stands in for a read from network storage
        return self.examples[index]


def collate(examples):
    rows, labels = zip(*examples)
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": torch.tensor(labels),
    }


class Classifier(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


class WeightHistograms(L.Callback):
    def __init__(self, every_n_steps):
        self.every_n_steps, self.histograms = every_n_steps, {}

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % self.every_n_steps == 0:
            self.histograms = {name: weight.detach().histogram(64) for name, weight in module.named_parameters()}


def load(name):
    if name is None:
        config = transformers.BertConfig(vocab_size=256, hidden_size=96, num_hidden_layers=1, num_labels=len(MODULES))
        return transformers.BertForSequenceClassification(config), lambda text: list(text.encode())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(MODULES))
    return model, transformers.AutoTokenizer.from_pretrained(name).encode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the run's folder under lightning_logs")
    parser.add_argument("--model", help="from the Hugging Face hub. By default, a tiny BERT that needs no download")
    parser.add_argument("--by-length", action="store_true")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--histograms-every", type=int, default=1, metavar="STEPS")
    parser.add_argument("--samples", type=int, default=400)
    options = parser.parse_args()

    L.seed_everything(0)
    torch.set_num_threads(1)  # leaves a core for the loader
    model, encode = load(options.model)
    dataset = Docstrings(encode, options.samples)
    lengths = [len(ids) for ids, _ in dataset.examples]
    sampler = LengthAwareSampler(lengths, batch_size=8) if options.by_length else None
    loader = DataLoader(
        dataset, batch_size=8, shuffle=sampler is None, sampler=sampler, num_workers=options.workers, collate_fn=collate
    )
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=8,
        enable_checkpointing=False,
        logger=CSVLogger("lightning_logs", options.name, version=0),
        callbacks=[WeightHistograms(options.histograms_every), ThroughputMFUCallback(peak_flops="measure")],
    )
    trainer.fit(Classifier(model), loader)


if __name__ == "__main__":
    main()
