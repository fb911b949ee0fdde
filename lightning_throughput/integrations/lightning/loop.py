"""Questions about a running Trainer. Lightning's private names are all here."""

import math
from collections.abc import Mapping
from typing import Any

import torch


class Loop:
    """A Trainer, for the length of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, stage: str) -> None:
        self.trainer, self.stage = trainer, stage
        self.is_training = stage == "fit"
        self._loop = getattr(trainer, f"{stage}_loop")
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._first_global_step = trainer.global_step

    @property
    def step(self) -> int:
        """The loggers' x-axis. `global_step` is not: it doubles with two optimizers."""
        return self._epoch_loop._batches_that_stepped

    @property
    def has_trained_before(self) -> bool:
        """In an earlier `fit`, or in the run whose checkpoint it has loaded."""
        return self._epoch_loop.batch_progress.total.ready > 0

    @property
    def validation_loop(self) -> Any:
        return self._epoch_loop.val_loop

    def step_that_ends(self) -> int | None:
        """With this batch. None while gradients are accumulated."""
        if self.trainer.accumulate_grad_batches > 1 and self.is_training and self._epoch_loop._should_accumulate():
            return None
        return self._epoch_loop._batches_that_stepped

    @property
    def ranks_per_batch(self) -> int:
        world_size = self.trainer.world_size
        replicas = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas") or world_size
        return max(world_size // replicas, 1)

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def fetcher_of_the_step(self) -> Any:
        """If the step takes `dataloader_iter`, the object whose `iterator` it draws from."""
        fetcher = self._loop._data_fetcher
        return fetcher if type(fetcher).__name__ == "_DataLoaderIterDataFetcher" else None

    @property
    def combines_loaders(self) -> bool:
        """Into one batch."""
        return len(self.loaders) > 1 and self._loop._combined_loader._mode != "sequential"

    def parts(self, batch: Any) -> list[Any]:
        """The batch of each loader in a `CombinedLoader`."""
        try:
            return _split(self._loop._combined_loader.iterables, batch)
        except (LookupError, TypeError, ValueError):  # a transfer hook has merged them
            return [batch]

    def remaining_seconds(self, steps_run: int, step_seconds: float) -> float:
        """Until `max_steps`, `max_epochs` or `max_time`."""
        timers = [callback for callback in self.trainer.callbacks if hasattr(callback, "time_remaining")]
        limits = [seconds for timer in timers if (seconds := timer.time_remaining()) is not None]
        return max(min([self._steps_left(steps_run) * step_seconds, *limits]), 0)

    def _steps_left(self, steps_run: int) -> float:
        trainer, left = self.trainer, math.inf
        if trainer.max_steps > 0 and (optimizer_steps := trainer.global_step - self._first_global_step):
            left = (trainer.max_steps - trainer.global_step) * steps_run / optimizer_steps
        batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
        if (trainer.max_epochs or -1) > 0 and batches < math.inf:
            later_epochs = (trainer.max_epochs - trainer.current_epoch - 1) * math.ceil(batches / accumulate)
            left = min(left, later_epochs + math.ceil((batches - self._epoch_loop.batch_idx - 1) / accumulate))
        return left

    def stop(self) -> None:
        self.trainer.fit_loop.min_epochs, self._epoch_loop.min_steps = 0, None
        self.trainer.should_stop = True

    def publish(self, metrics: dict[str, torch.Tensor], stale: list[str], progress: dict[str, str]) -> None:
        """The public properties would first compute, and perhaps synchronise, the user's own metrics."""
        connector = self.trainer._logger_connector
        for key in stale:
            connector._callback_metrics.pop(key, None)
        connector._callback_metrics.update(metrics)
        connector._progress_bar_metrics.update(progress)


def is_spawned(trainer: Any) -> bool:
    """Under `ddp_spawn` and `ddp_notebook`, a copy of the callback trains in another process."""
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def close_progress_bar(trainer: Any) -> None:
    """The rich bar would close only after our `teardown`, and so stand below the summary."""
    if stop := getattr(trainer.progress_bar_callback, "_stop_progress", None):
        stop()


def _split(loaders: Any, batch: Any) -> list[Any]:
    if isinstance(loaders, Mapping):
        return [part for key in loaders for part in _split(loaders[key], batch[key])]
    if isinstance(loaders, (list, tuple)):
        return [part for pair in zip(loaders, batch, strict=True) for part in _split(*pair)]
    return [] if batch is None else [batch]
