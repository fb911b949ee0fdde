"""Under `ddp_spawn` and `ddp_notebook` a copy of the callback trains. It hands its summary back in a temporary file."""

import multiprocessing.context
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_throughput.report.summary import RunSummary


class Handover:
    def __init__(self, name: str | None = None) -> None:
        self._name = name or f"lightning_throughput-{uuid.uuid4().hex}.json"
        if name is None:  # the original; a copy must leave the file for it
            weakref.finalize(self, self._path.unlink, missing_ok=True)

    @property
    def _path(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)

    def name_for_a_copy(self) -> str | None:
        """Only a process that is being spawned gets it. Any other copy of the callback has nothing to hand back."""
        context: Any = multiprocessing.context
        return self._name if context.get_spawning_popen() else None

    def leave(self, summary: RunSummary) -> None:
        self._path.write_text(summary.to_json(), encoding="utf-8")

    def take(self) -> RunSummary | None:
        if not self._path.exists():
            return None
        summary = RunSummary.load(str(self._path))
        self._path.unlink()
        return summary
