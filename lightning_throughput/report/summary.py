"""The summary of a run, and its file."""

import json
import math
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_throughput.report.checking import checked
from lightning_throughput.report.compare import compare
from lightning_throughput.report.data import Finding, Setup, SummaryData
from lightning_throughput.report.text import render, render_with_notes
from lightning_throughput.units import rate_key

FORMAT_VERSION = 2
FILE_NAME = "throughput_summary.json"


class SummaryError(ValueError):
    """A summary cannot be read. The message says which, and why."""


@dataclass(frozen=True)
class RunSummary(SummaryData):
    """The account of a run: its speed, where its time went and what to change. `print` shows it."""

    def __str__(self) -> str:
        return render(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunSummary":
        """From any format version up to ours."""
        fields = dict(stored)
        if fields.pop("version") == 1:
            units = ("tokens", "frames", "samples")
            fields["headline"] = next((unit for unit in units if rate_key(unit) in fields["rates"]), "samples")
        fields["setup"] = Setup(**fields["setup"])
        fields["findings"] = [Finding(**finding) for finding in fields["findings"]]
        return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def save(self, folder: str) -> None:
        filesystem, path = locate(folder)
        filesystem.makedirs(path, exist_ok=True)
        unfinished = f"{path}/.{uuid.uuid4().hex}.tmp"  # so that no reader, and no kill, meets half a file
        filesystem.write_text(unfinished, self.to_json(), encoding="utf-8")
        filesystem.mv(unfinished, f"{path}/{FILE_NAME}")

    @classmethod
    def load(cls, location: str) -> "RunSummary":
        """From the file, its folder, or a folder above that holds just one. Any fsspec URL will do."""
        try:
            filesystem, path = locate(location)
            content = filesystem.read_bytes(_find(filesystem, path, location))
        except (OSError, ImportError) as error:
            raise SummaryError(f"{location} cannot be read: {error}") from error
        try:
            stored = checked(json.loads(content, parse_constant=lambda _: None, parse_float=_finite_or_none), dict)
            version = checked(stored["version"], int, "version")
            if version <= FORMAT_VERSION:
                summary = cls.from_dict({"version": version, **checked(stored, SummaryData)})
                # Fields of the right types may still not fit together. These calls meet every one.
                render_with_notes(summary)
                compare({"it": summary, "itself": summary})
                summary.to_json()
                return summary
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise SummaryError(f"the summary in {location} is damaged: it is not JSON ({error})") from error
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise SummaryError(f"the summary in {location} is damaged: {cause}") from error
        raise SummaryError(
            f"the summary in {location} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade lightning-throughput"
        )


def _finite_or_none(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None


def locate(location: str) -> tuple[Any, str]:
    """A file system, and the path in it."""
    import fsspec

    if "://" not in str(location):  # fsspec would take a folder named a::b for a chain of two URLs
        return fsspec.filesystem("file"), Path(location).expanduser().absolute().as_posix()
    try:
        return fsspec.url_to_fs(str(location))
    except ValueError as error:
        raise OSError(error) from error


def _find(filesystem: Any, path: str, location: str) -> str:
    if not filesystem.exists(path):
        raise SummaryError(f"{location} does not exist")
    if filesystem.isfile(path):
        return path
    if filesystem.isfile(f"{path}/{FILE_NAME}"):
        return f"{path}/{FILE_NAME}"
    found = [file for file in filesystem.find(path, maxdepth=4) if file.endswith(f"/{FILE_NAME}")]
    if not found:
        raise SummaryError(f"{location} has no {FILE_NAME}. A run writes it at its first log step with rates")
    if len({filesystem.read_bytes(file) for file in found}) > 1:  # each logger of one run has the same copy
        runs = ", ".join(file.removesuffix(f"/{FILE_NAME}") for file in found)
        raise SummaryError(f"{location} holds several runs. Name one or more of them: {runs}")
    return found[0]
