"""What is particular to the Trainer of transformers."""

import pytest
import torch
import transformers as T
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_throughput import RunSummary, ThroughputMFUCallback, TransformersCallback
from tests.helpers import PEAK, our_warnings
from tests.integrations.loops import BATCH_SIZE, LENGTHS, Job, JobTrainer, hand_count, rows
from tests.models import llama
from tests.versions import COMPILED_FLOPS


def measuring(**options):
    return TransformersCallback(**{"peak_flops": PEAK, "verbose": False, **options})


@pytest.fixture
def trusted_checkpoints(monkeypatch):
    """Older transformers cannot otherwise load its own random state under torch 2.6, even without us."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.mark.parametrize("accumulate", [4, 5], ids=["whole steps", "a short last step"])  # of 12 batches an epoch
def test_the_stock_trainer_logs_our_figures_on_its_own_rows(tmp_path, accumulate):
    callback = measuring()
    arguments = T.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=accumulate,
        num_train_epochs=2,
        logging_steps=4,
        report_to=["tensorboard"],
        save_strategy="no",
    )
    trainer = T.Trainer(llama(), arguments, train_dataset=rows(), callbacks=[callback])
    result = trainer.train()
    if trainer.state.max_steps == 4:
        pytest.skip("this transformers takes no short step at the end of an epoch")
    samples = 24 + BATCH_SIZE * accumulate  # an epoch and a step
    assert RunSummary.load("out").totals == callback.summary.totals == {"batches": 6, **hand_count(LENGTHS * 2)}
    logged, closing = trainer.state.log_history
    assert (logged["step"], logged["seen/samples"], "loss" in logged) == (4, samples, True)
    assert (closing["step"], closing["seen/samples"], "train_loss" in closing) == (6, 48, True)
    assert not [key for key in result.metrics if "/" in key]
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/seen/samples")] == [(4, samples), (6, 48)]


@pytest.mark.parametrize(
    ("arguments", "options", "steps"),
    [
        ({"logging_strategy": "epoch"}, {}, [12, 24]),
        ({"logging_steps": 10, "logging_first_step": True}, {}, [1, 10, 20, 24]),
        ({"logging_steps": 0.5}, {}, [12, 24]),
        ({"logging_strategy": "no"}, {}, [24]),
        ({"logging_steps": 500}, {"log_every_n_steps": 8}, [8, 16, 24]),
    ],
)
def test_rows_come_when_the_trainer_logs(arguments, options, steps):
    trainer = JobTrainer(Job(epochs=2), measuring(**options), **arguments)
    trainer.train()
    assert trainer.logged.steps("seen/samples") == steps
    assert trainer.logged["seen/samples"] == [BATCH_SIZE * step for step in steps]


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_totals_survive_a_resume(trusted_checkpoints, restores_callbacks):
    JobTrainer(Job(log_every=50), measuring(), save_strategy="steps", save_steps=5).train()
    callback = measuring()
    trainer = JobTrainer(Job(), callback, restore_callback_states_from_checkpoint=restores_callbacks)
    with our_warnings() as messages:
        trainer.train(resume_from_checkpoint="out/checkpoint-5")
    assert callback.summary.totals == {"batches": 12, **hand_count()}
    assert (callback.summary.steps, messages) == (7, [])


def test_a_checkpoint_saved_without_us_gets_a_message(trusted_checkpoints):
    JobTrainer(Job(), save_strategy="steps", save_steps=8).train()
    callback = measuring()
    with our_warnings() as messages:
        JobTrainer(Job(), callback).train(resume_from_checkpoint="out/checkpoint-8")
    assert callback.summary.totals["samples"] == 8
    assert ["Totals start here" in message for message in messages] == [True]


def test_data_wait_is_seen_after_a_resume(trusted_checkpoints, time):
    """The Trainer then skips batches, with a new loader."""
    JobTrainer(Job(), measuring(), save_strategy="steps", save_steps=2).train()
    job = Job(on_fetch=lambda: time.spend(1), on_forward=lambda _: time.spend(3))
    trainer = JobTrainer(job, measuring())
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    row = next(row for row in trainer.state.log_history if row["step"] == 8)
    assert (row["time/step_sec"], row["time/data_wait_fraction"]) == (4, 0.25)


def test_a_failure_of_the_loader_ends_the_run():
    fetches, backward = iter(range(5, -1, -1)), torch.autograd._engine_run_backward
    callback = measuring()
    trainer = JobTrainer(Job(on_fetch=lambda: 1 / next(fetches)), callback)
    loader_class = type(trainer.get_train_dataloader())
    iterate = loader_class.__iter__
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert callback.summary.totals["samples"] == 8  # the sixth fetch fails, and the loader is one batch ahead
    assert (torch.autograd._engine_run_backward, loader_class.__iter__) == (backward, iterate)


def test_a_save_is_a_pause(time, monkeypatch):
    monkeypatch.setattr(JobTrainer, "_save_rng_state", lambda *_: time.spend(100))
    callback, job = measuring(), Job(on_forward=lambda _: time.spend(1))
    JobTrainer(job, callback, save_strategy="steps", save_steps=4).train()
    assert callback.summary.rates["time/step_sec"] == 1
    assert callback.summary.breakdown["checkpoint"] == pytest.approx(300 / 312)


def test_counts_from_compute_loss_and_a_second_train():
    callback = measuring(units={"windows": None})
    trainer = JobTrainer(Job(on_forward=lambda _: callback.count(windows=3)), callback)
    for _ in range(2):
        trainer.train()
        assert callback.summary.totals["windows"] == 36
    assert not {"training_step", "log", "evaluate"} & vars(trainer).keys()


def test_the_console_shows_two_of_our_figures(capsys):
    JobTrainer(Job(log_every=6), measuring(verbose=True)).train()
    row = next(line for line in capsys.readouterr().out.splitlines() if "'loss'" in line)
    assert "throughput/tokens_per_sec" in row and "throughput/device/mfu" in row
    assert row.count("/") == 3


def test_an_interrupt_prints_the_summary(capsys):
    steps = iter(range(6))

    def interrupt(_):
        if next(steps) == 5:
            raise KeyboardInterrupt

    callback = measuring(verbose=True)
    with pytest.raises(KeyboardInterrupt):
        JobTrainer(Job(on_forward=interrupt), callback).train()
    assert callback.summary.totals["samples"] == 10
    assert str(callback.summary) in capsys.readouterr().out


def test_advice_on_padding_names_the_argument_of_this_release(time):
    callback = measuring()
    JobTrainer(Job(rows=rows([3] * 32), on_forward=lambda _: time.spend(1)), callback).train()
    (advice,) = [finding.change for finding in callback.summary.findings if finding.cause == "padding"]
    is_new = hasattr(T.TrainingArguments, "train_sampling_strategy")
    assert ('train_sampling_strategy="group_by_length"' if is_new else "group_by_length=True") in advice


def test_a_second_callback_does_nothing():
    first, second = measuring(), measuring()
    with our_warnings() as messages:
        JobTrainer(Job(), first, second).train()
    assert (first.summary.totals["samples"], second.summary, len(messages)) == (24, None, 1)


@pytest.mark.parametrize("arguments", [{"bf16": True}, {"torch_compile_backend": "eager"}], ids=["bf16", "compiled"])
def test_the_trainers_wrappers_change_no_total(arguments):
    callback = measuring()
    JobTrainer(Job(), callback, **arguments).train()
    expected = {"batches": 12, **hand_count()}
    if "torch_compile_backend" in arguments and not COMPILED_FLOPS:
        expected["flops"] = None
    assert callback.summary.totals == expected


def test_the_lightning_callback_names_the_right_class():
    with pytest.raises(TypeError, match=r"lightning_throughput\.TransformersCallback"):
        JobTrainer(Job(), ThroughputMFUCallback())


def test_prompts_that_come_again_at_each_step_of_a_generation_count_once():
    class Online(T.Trainer):
        """As TRL's: its loader gives six prompts three times over, and each step trains on two."""

        def compute_loss(self, model, inputs, *args, **kwargs):
            ids = torch.ones(2, 5, dtype=torch.long)
            return model(ids, labels=ids).loss

    arguments = T.TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=6, num_train_epochs=1, report_to=[], save_strategy="no"
    )
    arguments.steps_per_generation, arguments.remove_unused_columns = 3, False
    prompts = [{"prompt": "hello"}] * 18
    Online(llama(), arguments, list, prompts, callbacks=[callback := measuring()]).train()
    assert callback.summary.totals["samples"] == 6
