"""The summary of a run, and its file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
FILE_NAME = "throughput_summary.json"
BREAKDOWN = (
    *("compute", "padding", "recompute", "optimizer", "data_wait"),
    *("rank_wait", "validation", "checkpoint", "warmup", "other"),
)


class SummaryError(ValueError):
    """A summary cannot be read. The message says which, and why."""


@dataclass(frozen=True)
class Setup:
    device: str  # rank 0's, like the peak
    devices: int
    peak_flops: float | None
    peak_source: str  # "rated", "given" or "measured"
    flops_source: str  # "observation", "flops=" or "flops_per_token="


@dataclass(frozen=True)
class Finding:
    cause: str  # a key of the breakdown, "float32" or "throttling"
    share: float  # of the run's wall time
    gain: float  # the most that fixing it could add to the speed: 0.25 is 25% faster
    evidence: str
    change: str


@dataclass(frozen=True)
class RunSummary:
    setup: Setup
    steps: int
    measured_steps: int
    wall_seconds: float
    totals: dict[str, Any]  # as under `seen/`, over the job's lifetime; None where unknown
    rates: dict[str, float]  # by their logged keys, over all measured steps of this run
    breakdown: dict[str, float]  # shares of the wall time
    findings: list[Finding]
    slowest_rank: int | None = None  # None on one device
    slowest_host: str | None = None
    observed_steps: int = 0
    flops_spread: float = 0.0  # how far an observed step's FLOPs strayed from the fit, as a relative deviation
    notes: list[str] = field(default_factory=list)
    curve: list[dict[str, float]] = field(default_factory=list)
    benchmark: list[dict[str, float]] = field(default_factory=list)

    def __str__(self) -> str:
        from lightning_throughput.report.text import render

        return render(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1, allow_nan=False) + "\n"

    def save(self, folder: str) -> None:
        filesystem, path = _locate(folder)
        filesystem.makedirs(path, exist_ok=True)
        filesystem.write_text(f"{path}/{FILE_NAME}", self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, location: str) -> "RunSummary":
        """From the file, its folder, or a folder above that holds just one. Any fsspec URL will do."""
        try:
            filesystem, path = _locate(location)
            content = filesystem.read_bytes(_find(filesystem, path, location))
        except (OSError, ImportError) as error:
            raise SummaryError(f"{location} cannot be read: {error}") from error
        try:
            stored = json.loads(content)
            version = stored.pop("version")
            if version <= FORMAT_VERSION:
                findings = [Finding(**finding) for finding in stored["findings"]]
                summary = cls(**{**stored, "setup": Setup(**stored["setup"]), "findings": findings})
                str(summary)  # which meets every value, and fails on one of the wrong kind
                return summary
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise SummaryError(f"the summary in {location} is damaged: {cause}") from error
        raise SummaryError(
            f"the summary in {location} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade lightning-throughput"
        )


def _locate(location: str) -> tuple[Any, str]:
    import fsspec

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
        raise SummaryError(f"{location} has no {FILE_NAME}. It is written when a fit with ThroughputMFUCallback ends")
    if len({filesystem.read_bytes(file) for file in found}) > 1:  # each logger of one run has the same copy
        runs = ", ".join(file.removesuffix(f"/{FILE_NAME}") for file in found)
        raise SummaryError(f"{location} holds several runs. Name one or more of them: {runs}")
    return found[0]
