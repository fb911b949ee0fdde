"""Gathers what explains a run's time on this rank, beyond the records that all ranks exchange."""

import math

import torch

from lightning_throughput.engine import loaders
from lightning_throughput.engine.interruptions import GarbageCollections, Recompilations
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.recorder import Recorder
from lightning_throughput.engine.records import RankState
from lightning_throughput.engine.timed_step import TimedStep
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.report.evidence import Evidence, ModelFacts
from lightning_throughput.report.findings.slowdown import describe_slowdown

_SLOWDOWN_WORTH_A_WARNING = 60.0  # seconds lost. Less can wait for the summary

_WHAT = "Explaining the time"


class Diagnosis:
    """No method raises."""

    def __init__(self, job: Job, recorder: Recorder, messages: Messages, machine: Machine, patches: Patches) -> None:
        self._job, self._recorder, self._messages = job, recorder, messages
        self.timed_step = TimedStep(job, recorder, messages)
        patches.on_undo(self.timed_step.abandon)
        self._collections = None
        if job.ranks.world_size > 1:  # where one rank's pause holds up all the others
            self._collections = GarbageCollections(machine.host_seconds, recorder, patches)
        self._recompilations = messages.attempt("Noticing compilation", Recompilations)
        self._detects_anomalies = False
        self._blocks_checked = 0

    def note_settings(self) -> None:
        """The usual step is spared this call, and every run begins with some that are not usual."""
        self._detects_anomalies = torch.is_anomaly_enabled()

    def note_step_left_out(self) -> None:
        if self._collections:
            self._collections.forget_this_step()

    def warn_of_slowdown(self) -> None:
        blocks = self._recorder.timeline.full_blocks
        if blocks > self._blocks_checked and self._job.is_training:
            self._blocks_checked = blocks
            self._messages.attempt(_WHAT, self._warn_of_slowdown)

    def complete(self, state: RankState) -> RankState:
        """Adds what other ranks need to know. The device has finished all steps so far."""
        self.timed_step.read()
        profile = self.timed_step.profile
        collective_seconds = profile.collective_seconds if profile else math.nan
        gc_seconds = self._collections.seconds if self._collections else math.nan
        other_seconds = self._recorder.timeline.other_seconds
        return state._replace(gc_seconds=gc_seconds, other_seconds=other_seconds, collective_seconds=collective_seconds)

    def evidence(self) -> Evidence:
        job, attempt = self._job, self._messages.attempt
        return Evidence(
            framework=job.framework,
            rank=job.ranks.rank,
            host_of=job.ranks.host_of,
            timeline=self._recorder.timeline,
            runs_behind=self._recorder.runs_behind,
            profile=self.timed_step.profile,
            loaders=attempt(_WHAT, loaders.describe, job.loaders, job.model) or loaders.LoaderSetup(),
            model=attempt(_WHAT, ModelFacts.of, job.model) or ModelFacts(),
            optimizers=job.optimizers,
            detects_anomalies=self._detects_anomalies,
            recompile_reason=attempt(_WHAT, self._recompilations.main_reason) if self._recompilations else None,
        )

    def _warn_of_slowdown(self) -> None:
        slowdown = self._recorder.timeline.slowdown()
        if slowdown and sum(slowdown.lost.values()) >= _SLOWDOWN_WORTH_A_WARNING:
            self._messages.say("The run has slowed down", describe_slowdown(slowdown))
