"""The one file that touches Lightning's private names and parallel layouts."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.utils.data import default_collate

from lightning_throughput.batches.text import Hints
from lightning_throughput.notes import Notes
from lightning_throughput.patches import patched
from lightning_throughput.record import BACKWARD, CHECKPOINT, DATA_WAIT, FORWARD, OPTIMIZER, VALIDATION

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def _loaded_callback_classes() -> list[type]:
    return [import_module(name).Callback for name in _LIGHTNINGS if name in sys.modules]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = (_loaded_callback_classes() or [import_module(_LIGHTNINGS[0]).Callback])[0]


class EitherCallback(_Callback):
    """A callback of both `lightning.pytorch` and `pytorch_lightning`, without the time to import the unused one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        cls.join_loaded_lightnings()
        return super().__new__(cls)

    @staticmethod
    def join_loaded_lightnings() -> None:
        if new := [base for base in _loaded_callback_classes() if base not in EitherCallback.__bases__]:
            EitherCallback.__bases__ += tuple(new)


def close_progress_bar(trainer: Any) -> None:
    """The rich bar would close only after our `teardown`, and so stand below the summary."""
    if stop := getattr(trainer.progress_bar_callback, "_stop_progress", None):
        stop()


def log_row(logger: Any, row: dict[str, float], step: int) -> None:
    """TensorBoardLogger writes an event for each scalar. One event for the row takes a tenth of the time."""
    method = getattr(logger.log_metrics, "__qualname__", "")
    if (
        method == "TensorBoardLogger.log_metrics"
        and not logger._prefix
        and "torch" in type(logger.experiment).__module__
    ):
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()
        for key, value in row.items():
            summary.value.add(tag=key, simple_value=value)
        logger.experiment._get_file_writer().add_summary(summary, step)
    else:
        logger.log_metrics(row, step)
        logger.save()


class Follower(Protocol):
    """What `Loop.instrument` reports to. Nothing here may raise, but for the function that it is given."""

    def enter(self, phase: int) -> int: ...

    def fetched(self, batch: Any) -> None: ...

    def run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...

    def save_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...


class Loop:
    """A Trainer, for the length of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, stage: str) -> None:
        self._trainer, self.stage = trainer, stage
        self.module: torch.nn.Module = trainer.lightning_module
        self.rank: int = trainer.global_rank
        self.world_size: int = trainer.world_size
        self.device: torch.device = trainer.strategy.root_device
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas") or self.world_size
        self.sharing: int = max(self.world_size // replicas, 1)  # how many ranks get the same batch
        self.uses_bf16 = "bf16" in str(trainer.precision)
        self.log_every_n_steps: int = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
        self._loop = getattr(trainer, f"{stage}_loop")
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._first_global_step = trainer.global_step
        self.fetches_in_step = type(self._loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    @property
    def step(self) -> int:
        """The loggers' x-axis. `global_step` is not: it doubles with two optimizers."""
        return self._epoch_loop._batches_that_stepped

    def is_accumulating(self) -> bool:
        return (
            self._trainer.accumulate_grad_batches > 1 and self.stage == "fit" and self._epoch_loop._should_accumulate()
        )

    @property
    def continues(self) -> bool:
        """Whether this Trainer has trained before."""
        return self._epoch_loop.batch_progress.total.ready > 0

    @property
    def interrupted(self) -> bool:
        return self._trainer.interrupted

    @property
    def spawned(self) -> bool:
        return type(self._trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"

    def hints(self) -> Hints:
        configs = [config for module in self.module.modules() if (config := vars(module).get("config")) is not None]
        loaders = self._loop._combined_loader.flattened
        return Hints(
            reads_text=any(hasattr(config, "vocab_size") for config in configs),
            encoder_decoder=any(getattr(config, "is_encoder_decoder", False) is True for config in configs),
            stacked=all(getattr(loader, "collate_fn", None) is default_collate for loader in loaders),
        )

    def parts(self, batch: Any) -> list[Any]:
        """The batch of each loader in a `CombinedLoader`."""
        combined = self._loop._combined_loader
        if len(combined.flattened) > 1 and combined._mode != "sequential":
            with suppress(LookupError, TypeError, ValueError):  # a transfer hook has merged them
                return _split(combined.iterables, batch)
        return [batch]

    def steps_left(self, steps_run: int) -> float:
        trainer, left = self._trainer, math.inf
        if trainer.max_steps > 0 and (optimizer_steps := trainer.global_step - self._first_global_step):
            left = (trainer.max_steps - trainer.global_step) * steps_run / optimizer_steps
        batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
        if (trainer.max_epochs or -1) > 0 and batches < math.inf:
            later_epochs = (trainer.max_epochs - trainer.current_epoch - 1) * math.ceil(batches / accumulate)
            left = min(left, later_epochs + math.ceil((batches - self._epoch_loop.batch_idx - 1) / accumulate))
        return max(left, 0)

    def seconds_left(self) -> float:
        timers = [
            callback.time_remaining() for callback in self._trainer.callbacks if hasattr(callback, "time_remaining")
        ]
        return max(min((seconds for seconds in timers if seconds is not None), default=math.inf), 0)

    def stop(self) -> None:
        self._trainer.fit_loop.min_epochs, self._epoch_loop.min_steps = 0, None
        self._trainer.should_stop = True

    @property
    def loggers(self) -> list[Any]:
        return self._trainer.loggers if self.rank == 0 else []

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    def publish(self, metrics: dict[str, torch.Tensor], stale: list[str], progress: dict[str, str]) -> None:
        """The public properties would first compute, and perhaps synchronise, the user's own metrics."""
        connector = self._trainer._logger_connector
        for key in stale:
            connector._callback_metrics.pop(key, None)
        connector._callback_metrics.update(metrics)
        connector._progress_bar_metrics.update(progress)

    def instrument(self, follower: Follower, stack: ExitStack, notes: Notes) -> None:
        """Wraps what no hook brackets, until the stack is closed."""
        trainer, strategy, epochs = self._trainer, self._trainer.strategy, self._epoch_loop

        def wrap(owner: Any, path: str, around: Wrapper) -> None:
            try:
                *parents, name = path.split(".")
                for parent in parents:
                    owner = getattr(owner, parent)
                stack.enter_context(patched(owner, name, around))
            except AttributeError as error:
                notes.failed(f"Following Lightning's {path}", error)

        def step(run: Callable[..., Any]) -> Callable[..., Any]:
            def fetching(*args: Any, **kwargs: Any) -> Any:
                with patched(self._loop._data_fetcher, "iterator", partial(_telling, follower)):
                    return run(*args, **kwargs)

            return partial(follower.run_step, fetching if self.fetches_in_step else run)

        if self.stage != "fit":
            wrap(strategy, {"validate": "validation_step"}.get(self.stage, f"{self.stage}_step"), step)
            return
        automatic = trainer.lightning_module.automatic_optimization
        wrap(epochs, "automatic_optimization.run" if automatic else "manual_optimization.run", step)
        wrap(epochs, "on_run_start", _from_now(follower, DATA_WAIT))  # it starts the loader's workers
        wrap(epochs, "_on_before_fetch", _from_now(follower, DATA_WAIT))
        wrap(epochs, "val_loop.run", _during(follower, VALIDATION))
        wrap(strategy, "backward", (_from_now if automatic else _during)(follower, BACKWARD))
        wrap(strategy, "optimizer_step", _optimizer_step(follower, automatic))
        wrap(strategy, "remove_checkpoint", _during(follower, CHECKPOINT))
        wrap(trainer, "save_checkpoint", lambda save: partial(follower.save_checkpoint, save))


def _from_now(follower: Follower, phase: int) -> Wrapper:
    """Time goes to this phase from the call on."""

    def around(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            follower.enter(phase)
            return function(*args, **kwargs)

        return timed

    return around


def _during(follower: Follower, phase: int) -> Wrapper:
    """Time goes to this phase during the call, and then back to the one before."""

    def around(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            before = follower.enter(phase)
            try:
                return function(*args, **kwargs)
            finally:
                follower.enter(before)

        return timed

    return around


def _optimizer_step(follower: Follower, automatic: bool) -> Wrapper:
    """The closure is the model's, however often the optimizer calls it."""

    def around(step: Callable[..., Any]) -> Callable[..., Any]:
        def timed(optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            def model() -> Any:
                follower.enter(FORWARD)
                loss = closure()
                follower.enter(OPTIMIZER)
                return loss

            return step(optimizer, model, *args, **kwargs)

        return timed if automatic else _during(follower, FORWARD)(timed)

    return around


def _telling(follower: Follower, batches: Iterator[Any]) -> Iterator[Any]:
    def fetch() -> Any:
        fetched = _during(follower, DATA_WAIT)(next)(batches)
        follower.fetched(fetched[0])
        return fetched

    return iter(fetch, None)


def _split(loaders: Any, batch: Any) -> list[Any]:
    if isinstance(loaders, Mapping):
        return [part for key in loaders for part in _split(loaders[key], batch[key])]
    if isinstance(loaders, (list, tuple)):
        return [part for pair in zip(loaders, batch, strict=True) for part in _split(*pair)]
    return [] if batch is None else [batch]
