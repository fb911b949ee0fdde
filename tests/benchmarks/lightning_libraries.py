"""The callback, with default arguments, in libraries that bring their own LightningModule, loader and often Trainer.

python -m tests.benchmarks.lightning_libraries [case ...]

It needs an environment of its own: pip install . darts neuralforecast gluonts chemprop scvi-tools pytorch-tabular rl4co

Each case trains on made-up data, and returns how many samples that holds. FLOPs come from torch's own counter, over the
batches of a second run with the same seeds. Both runs write attention out as matmuls.
"""

import contextlib
import importlib
import os
import random
import tempfile
from functools import partial

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytorch_lightning
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_throughput import ThroughputMFUCallback
from tests.benchmarks.table import print_table
from tests.helpers import our_warnings
from tests.reference import flop_counter

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0, "accelerator": "cpu"}


def walk(steps, variables=1):
    return np.random.randn(steps, variables).astype("float32").cumsum(0)


def darts(model, callback, **options):
    from darts import TimeSeries, models

    options |= {"batch_size": 4, "n_epochs": 1, "pl_trainer_kwargs": {**QUIET, "callbacks": [callback]}}
    getattr(models, model)(24, 8, random_state=0, **options).fit([TimeSeries.from_values(walk(100, 3))] * 2)
    return 2 * (100 - 24 - 8 + 1)


def neuralforecast(model, callback, **options):
    from neuralforecast import NeuralForecast, models

    frame = pd.DataFrame({"unique_id": np.repeat(range(8), 80), "ds": np.tile(range(80), 8), "y": walk(640)[:, 0]})
    options |= {"max_steps": 30, "batch_size": 4, "windows_batch_size": 32, "callbacks": [callback], **QUIET}
    NeuralForecast([getattr(models, model)(h=8, input_size=16, **options)], freq=1).fit(frame)
    return 30 * 4  # series. The step cuts its own windows from them


def gluonts(estimator, callback):
    from gluonts.dataset.common import ListDataset

    series = ListDataset([{"start": "2020-01-01", "target": walk(200)[:, 0]} for _ in range(5)], freq="D")
    options = {"num_batches_per_epoch": 30, "trainer_kwargs": {**QUIET, "max_epochs": 1, "callbacks": [callback]}}
    getattr(importlib.import_module("gluonts.torch"), estimator)("D", 8, batch_size=4, **options).train(series)
    return 30 * 4


def chemprop(callback):
    from chemprop import data, models, nn

    smiles = random.choices(["CCO", "c1ccccc1", "CC(=O)O", "CCN(CC)CC", "C", "OCC(O)CO", "c1ccncc1C"], k=158)
    molecules = data.MoleculeDataset([data.MoleculeDatapoint.from_smi(one, np.random.randn(1)) for one in smiles])
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN())
    L.Trainer(**QUIET, max_epochs=1, callbacks=[callback]).fit(model, data.build_dataloader(molecules, batch_size=4))
    return len(smiles)


def scvi_tools(name, callback, **fields):
    import scvi

    cells, model = scvi.data.synthetic_iid(), getattr(scvi.model, name)
    model.setup_anndata(cells, batch_key="batch", **fields)
    model(cells).train(max_epochs=2, batch_size=16, train_size=1.0, callbacks=[callback], **QUIET)
    return 2 * len(cells)


def pytorch_tabular(model, callback):
    from pytorch_tabular import TabularModel, config, models

    numbers = {f"x{i}": np.random.randn(400) for i in range(4)}
    categories = {f"c{i}": np.random.choice(list("abcde"), 400) for i in range(6)}
    frame = pd.DataFrame({**numbers, **categories, "y": np.random.choice(2, 400)})
    plain = {"progress_bar": "none", "checkpoints": None, "early_stopping": None, "load_best": False}
    TabularModel(
        data_config=config.DataConfig(target=["y"], continuous_cols=[*numbers], categorical_cols=[*categories]),
        model_config=getattr(models, model)(task="classification"),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(max_epochs=1, batch_size=8, accelerator="cpu", **plain),
    ).fit(frame[:320], frame[320:], callbacks=[callback])
    return 320


def rl4co(model, problem, callback, **options):
    from rl4co import envs, models

    environment = getattr(envs, problem)(generator_params={"num_loc": 8})
    sizes = {"batch_size": 4, "train_data_size": 160, "val_data_size": 4, "test_data_size": 4}
    L.Trainer(**QUIET, max_epochs=1, callbacks=[callback]).fit(getattr(models, model)(environment, **sizes, **options))
    return 160


CASES = {
    "Darts, N-BEATS": partial(darts, "NBEATSModel", num_stacks=2, layer_widths=16),
    "Darts, Transformer": partial(darts, "TransformerModel"),
    "NeuralForecast, PatchTST": partial(neuralforecast, "PatchTST", hidden_size=16, n_heads=2),
    "NeuralForecast, TimesNet": partial(neuralforecast, "TimesNet", hidden_size=8, conv_hidden_size=8),
    "GluonTS, DeepAR": partial(gluonts, "DeepAREstimator"),
    "GluonTS, WaveNet": partial(gluonts, "WaveNetEstimator"),
    "Chemprop": chemprop,
    "scvi-tools, scVI": partial(scvi_tools, "SCVI"),
    "scvi-tools, scANVI": partial(scvi_tools, "SCANVI", labels_key="labels", unlabeled_category="label_0"),
    "PyTorch Tabular, FT-Transformer": partial(pytorch_tabular, "FTTransformerConfig"),
    "RL4CO, REINFORCE on routing": partial(rl4co, "AttentionModel", "CVRPEnv", baseline="exponential"),
    "RL4CO, PPO": partial(rl4co, "AMPPO", "TSPEnv", mini_batch_size=2),
}


class Uncopied:
    """NeuralForecast trains a deep copy of its model and callbacks, and the results are wanted here."""

    def __deepcopy__(self, memo):
        return self


class Measured(Uncopied, ThroughputMFUCallback):
    pass


class Reference(Uncopied, L.Callback, pytorch_lightning.Callback):
    flops = 0

    def on_train_batch_start(self, *_):
        self.counter = flop_counter().__enter__()

    def on_train_batch_end(self, *_):
        self.counter.__exit__(None, None, None)
        self.flops += self.counter.get_total_flops()


def train(case, callback):
    L.seed_everything(0, verbose=False)
    with sdpa_kernel(SDPBackend.MATH), contextlib.redirect_stdout(None):
        return case(callback)


def row(name):
    train(CASES[name], reference := Reference())
    with our_warnings() as messages:
        samples = train(CASES[name], callback := Measured(verbose=False))
    totals = dict(callback.summary.totals)
    counted, flops = totals.pop("samples"), totals.pop("flops")
    notes = [message for message in messages if "no rated peak" not in message]
    notes += [f"{count} {unit}" for unit, count in totals.items() if unit != "batches"]
    return [
        name,
        f"{counted:,}" if counted == samples else f"WRONG: {counted} for {samples}",
        "absent" if flops is None else f"{flops / reference.flops:.4f}",
        str(callback.summary.observed_steps),
        " ".join(notes),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # for their logs and checkpoints
        print_table(["Case", "Samples", "FLOPs over torch's", "Observed steps", "Messages, other counts"], CASES, row)
