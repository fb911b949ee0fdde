"""The `lightning-throughput` command."""

import argparse
import io
import json
import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_throughput.report.compare import compare
from lightning_throughput.report.summary import FILE_NAME, RunSummary, SummaryError
from lightning_throughput.report.text import render_with_notes, units_with_rates
from lightning_throughput.report.wording import spoken
from lightning_throughput.units import rate_key


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lightning-throughput", description="True throughput and MFU for Lightning.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small language model and show its throughput and MFU")
    demo.add_argument("--model", metavar="NAME", help="a causal language model, from the Hugging Face hub or a folder")
    demo.add_argument("--devices", type=_positive, default=1, help="more than one runs DDP (default: 1)")
    demo.add_argument("--steps", type=_positive, help="how many steps to train")
    demo.add_argument("--batch-size", type=_positive, help="samples on each device")
    demo.add_argument("--seq-len", "--length", type=_positive, help="the longest row, in tokens")
    demo.add_argument(
        "--benchmark", type=_positive, nargs="?", const=5, metavar="STEPS",
        help="time 5 steps, or STEPS, on full rows of --seq-len tokens, and print them as a table",
    )  # fmt: skip

    report = commands.add_parser("report", help="print the summary of a run, or compare several")
    report.add_argument("runs", nargs="+", metavar="RUN", help=f"a log folder, or its {FILE_NAME}")
    report.add_argument("--plot", metavar="FILE", help="also draw them, as .png, .svg or .pdf")

    report.add_argument("--json", action="store_true", help="print the summaries as JSON, for scripts")
    report.add_argument(
        "--fail-below", type=_ratio, metavar="RATIO",
        help="exit with status 1 if the last run is slower than this share of the first, such as 0.95",
    )  # fmt: skip

    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a run's name may be more than the console can show
    if options.command == "report":
        if options.fail_below and len(options.runs) < 2:
            report.error("--fail-below compares the last run with the first, so it needs two runs or more")
        _report(options.runs, options.plot, options.json, options.fail_below)
    else:
        from lightning_throughput.demo import run_demo

        run_demo(options.model, options.devices, options.steps, options.batch_size, options.seq_len, options.benchmark)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def _ratio(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number, such as 0.95, not {text!r}")


def _report(locations: list[str], picture: str | None, as_json: bool, fail_below: float | None) -> None:
    try:
        runs = dict(zip(_short_names(locations), map(RunSummary.load, locations)))
    except SummaryError as error:
        sys.exit(f"lightning-throughput: {error}")
    summaries = list(runs.values())
    if as_json:
        print(json.dumps([_as_json(name, summary, summaries[0]) for name, summary in runs.items()], indent=1))
    else:
        print(compare(runs) if len(runs) > 1 else render_with_notes(*summaries))
    if picture:
        try:
            from lightning_throughput.report.plot import plot

            plot(runs, picture)
        except ModuleNotFoundError:
            sys.exit('lightning-throughput: --plot needs matplotlib: pip install matplotlib, or the "plot" extra')
        except (OSError, ValueError, TypeError) as error:
            sys.exit(f"lightning-throughput: {picture} cannot be written: {error}")
    if fail_below:
        _check_speed(summaries[-1], summaries[0], fail_below)


def _as_json(name: str, summary: RunSummary, first: RunSummary) -> dict[str, Any]:
    speed = relative_speed(summary, first)
    return {"name": name, "relative_speed": speed.ratio if speed else None, **summary.to_dict()}


def _check_speed(last: RunSummary, first: RunSummary, least_ratio: float) -> None:
    speed = relative_speed(last, first)
    if speed is None:
        sys.exit("lightning-throughput: the first and the last run have no rate in common, so --fail-below cannot pass")
    if speed.ratio < least_ratio:
        sys.exit(
            f"lightning-throughput: the last run has {speed.ratio:.3f} of the first one's {spoken(speed.unit)}/s, "
            f"which is below {least_ratio:g}"
        )


class Speed(NamedTuple):
    unit: str
    ratio: float


def relative_speed(summary: RunSummary, first: RunSummary) -> Speed | None:
    """In the first run's headline unit, or the next that both have."""
    for unit in units_with_rates(first):
        if rate_key(unit) in summary.rates and first.rates[rate_key(unit)] > 0:
            return Speed(unit, summary.rates[rate_key(unit)] / first.rates[rate_key(unit)])
    return None


def _short_names(locations: list[str]) -> list[str]:
    """Without the folders that all of them begin or end with."""
    paths = [os.path.abspath(location).removesuffix(os.sep + FILE_NAME).split(os.sep) for location in locations]
    for end in (0, -1):
        while all(len(path) > 1 and path[end] == paths[0][end] for path in paths):
            paths = [path[1:] if end == 0 else path[:-1] for path in paths]
    names = ["/".join(path) for path in paths]
    return [f"{name} #{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
