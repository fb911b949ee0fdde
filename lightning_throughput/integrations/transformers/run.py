"""One `Trainer.train` on one rank. The Trainer's events carry no batches, so we wrap a few of its methods."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from lightning_throughput._torch.backward import follow_backward
from lightning_throughput.engine.history import totals_to_state
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.records import Phase
from lightning_throughput.integrations.run import BaseRun, for_loggers
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.report.storage import Destination, Folder
from lightning_throughput.units import rate_key

# Our entry among the states of callbacks in trainer_state.json. Under the name of our class, the Trainer would replace
# the user's instance with a new one.
STATE_KEY = "lightning_throughput"

# Older releases have no `_run_epoch`. These are the calls in which their loop spends its time.
_PARTS_OF_AN_EPOCH = ("get_batch_samples", "training_step", "_maybe_log_save_evaluate")


class Run(BaseRun):
    """`finish(error)` ends the run through the callback, which keeps the summary."""

    def __init__(
        self,
        trainer: Any,
        monitor: Monitor,
        messages: Messages,
        finish: Callable[[BaseException | None], None],
        verbose: bool,
    ) -> None:
        super().__init__(monitor, messages)
        self._trainer, self._finish, self._verbose = trainer, finish, verbose
        self._row: Metrics = {}  # it waits for the Trainer's own row
        self._step_of_last_row = trainer.state.global_step

    def attach(self) -> None:
        """Each wrapper that cannot be attached costs one message."""
        trainer = self._trainer

        def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
            self.messages.attempt(f"Following the Trainer's {name}", self._patches.wrap, owner, name, around)

        follow_backward(self.tracker.run_backward, self._patches)
        wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        if hasattr(trainer, "get_batch_samples"):
            wrap(trainer, "get_batch_samples", self._get_batch_samples)
        else:
            wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch_over_bare_loader)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        wrap(trainer, "log", self._log)
        wrap(trainer, "evaluate", partial(self.tracker.during, Phase.VALIDATION))
        wrap(trainer, "predict", partial(self.tracker.during, Phase.VALIDATION))
        wrap(trainer, "save_model", partial(self.tracker.during, Phase.CHECKPOINT))
        wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        # No event tells of a failure.
        if hasattr(trainer, "_run_epoch"):
            wrap(trainer, "_run_epoch", self._finish_on_failure)
        else:
            wrap(trainer.callback_handler, "call_event", self._finish_on_failure)
            for name in _PARTS_OF_AN_EPOCH:
                if hasattr(trainer, name):
                    wrap(trainer, name, self._finish_on_failure)

    def _finish_on_failure(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._finish(error)
            raise

    # The step

    def _begin_epoch(self, call_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After all callbacks, the Trainer makes the loader's iterator, which may start its workers."""
        control = call_callbacks(*args, **kwargs)
        self.tracker.begin_epoch()
        self.tracker.enter(Phase.DATA_WAIT)
        return control

    def _get_batch_samples(self, get: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Only the fetches are data wait. The Trainer goes on to count labels, and waits there for the other ranks."""
        self.tracker.enter(Phase.OTHER)
        return get(_Fetches(batches, partial(self.tracker.during, Phase.DATA_WAIT, next)), *args, **kwargs)

    def _begin_epoch_over_bare_loader(self, call_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = call_callbacks(*args, **kwargs)
        self.messages.attempt("Following the Trainer's loader", self._follow_next_iterator)
        return control

    def _follow_next_iterator(self) -> None:
        """transformers 4.45 loops over the loader itself, or over a copy after a resume. Only their class reaches both.

        The epoch's iterator is the next to be made, so the class is changed only until then.
        """
        loader_class = type(self._trainer.callback_handler.train_dataloader)
        make_iterator, until_called = loader_class.__iter__, Patches()

        def iterate(loader: Any) -> Iterator[Any]:
            until_called.undo()
            batches = self._finish_on_failure(make_iterator, loader)
            self.tracker.enter(Phase.OTHER)
            return self._fetch_all(batches)

        until_called.replace(loader_class, "__iter__", iterate)
        self._patches.on_undo(until_called.undo)

    def _fetch_all(self, batches: Iterator[Any]) -> Iterator[Any]:
        end = object()  # or else StopIteration would pass for a failure
        while (batch := self._finish_on_failure(self.tracker.during, Phase.DATA_WAIT, next, batches, end)) is not end:
            yield batch

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A batch counts when it runs, not when it is fetched."""
        self.tracker.begin_batch()
        self.tracker.add_batch(self._share_of_one_step(inputs))
        self.tracker.start_model()
        try:
            return step(model, inputs, *args, **kwargs)
        finally:
            self.tracker.stop_model()

    def _share_of_one_step(self, inputs: Any) -> Any:
        """TRL's online trainers get all prompts of a generation again at each of its steps, and train on a share."""
        if type(inputs) is list and (steps := getattr(self._trainer.args, "steps_per_generation", None)):
            return inputs[: len(inputs) // steps]
        return inputs

    def end_step(self) -> None:
        self.tracker.end_batch(ends_step=True)
        self.after_step(self._steps_done() - 1)

    # Logging

    def _log_save_evaluate(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer may log off our beat: at the first step, at an epoch's end, or when a callback asks it to.

        It then gathers the loss from all ranks, so all of them are here.
        """
        step = self._steps_done()
        if self._trainer.control.should_log and step > self._step_of_last_row:
            self._row = for_loggers(self.monitor.row_now(step - 1, self._remaining_seconds) or {})
            self._step_of_last_row = step
        return function(*args, **kwargs)

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "train_runtime" in logs:  # the closing row, after which the loggers close
            self._finish(None)
        elif "loss" not in logs:
            return log(logs, *args, **kwargs)
        row = {key: value for key, value in self._row.items() if key not in logs}
        self._row = {}
        printers = Patches()
        try:
            self.messages.attempt("Following the loggers", self._keep_off_the_console, row, printers)
            logs.update(row)
            return log(logs, *args, **kwargs)
        finally:
            printers.undo()
            if "train_runtime" in logs:  # `train` returns this very dict
                for key in row:
                    logs.pop(key, None)

    def _keep_off_the_console(self, row: Metrics, patches: Patches) -> None:
        """The Trainer prints each row, and ours would add some twenty figures to it. Two are enough."""
        hidden = set(row)
        if self._verbose:
            hidden -= {rate_key(self.monitor.headline_unit), "throughput/device/mfu"}

        def on_log(print_row: Callable[..., Any], *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
            return print_row(*args, logs={key: value for key, value in logs.items() if key not in hidden}, **kwargs)

        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, (PrinterCallback, ProgressCallback)):
                patches.wrap(callback, "on_log", on_log)

    # Pauses

    def _save_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.tracker.during(Phase.CHECKPOINT, self.messages.attempt, "Saving the totals", self._put_totals_in_state)
        return self.tracker.during(Phase.CHECKPOINT, save, *args, **kwargs)

    def _put_totals_in_state(self) -> None:
        state = {**totals_to_state(self.monitor.totals_now()), "steps": self._steps_done()}
        self._trainer.state.stateful_callbacks[STATE_KEY] = state

    # For the base class

    def _steps_done(self) -> int:
        return self._trainer.state.global_step

    def _remaining_seconds(self, step_seconds: float) -> float:
        return max(self._trainer.state.max_steps - self._steps_done(), 0) * step_seconds

    def _stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def _write_row(self, row: Metrics, step: int) -> None:
        self._row, self._step_of_last_row = for_loggers(row), step + 1
        self._trainer.control.should_log = True  # it is already, unless the user gave `log_every_n_steps`

    def _write_last_row(self, row: Metrics, step: int, failed: bool) -> None:
        self._row = for_loggers(row)

    def _destinations(self) -> list[Destination]:
        folder = self._trainer.args.output_dir
        return [Folder(folder, folder)] if self._trainer.is_world_process_zero() else []


class _Fetches:
    """Stands in for the iterator of an epoch."""

    def __init__(self, batches: Iterator[Any], fetch: Callable[[Iterator[Any]], Any]) -> None:
        self._batches, self._fetch = batches, fetch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._fetch(self._batches)
