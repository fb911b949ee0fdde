"""The `lightning-throughput` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_throughput.report.summary import FILE_NAME, RunSummary, SummaryError
from lightning_throughput.report.text import compare, render_with_notes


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

    options = parser.parse_args(argv)
    if options.command == "report":
        _report(options.runs, options.plot)
    else:
        from lightning_throughput.demo import run_demo

        run_demo(options.model, options.devices, options.steps, options.batch_size, options.seq_len, options.benchmark)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def _report(locations: list[str], picture: str | None) -> None:
    try:
        runs = dict(zip(_short_names(locations), map(RunSummary.load, locations)))
    except SummaryError as error:
        sys.exit(f"lightning-throughput: {error}")
    print(compare(runs) if len(runs) > 1 else render_with_notes(*runs.values()))
    if picture:
        try:
            from lightning_throughput.report.plot import plot

            plot(runs, picture)
        except ModuleNotFoundError:
            sys.exit('lightning-throughput: --plot needs matplotlib: pip install matplotlib, or the "plot" extra')
        except (OSError, ValueError) as error:
            sys.exit(f"lightning-throughput: {picture} cannot be written: {error}")


def _short_names(locations: list[str]) -> list[str]:
    """Without the folders that all of them begin or end with."""
    paths = [os.path.abspath(location).removesuffix(os.sep + FILE_NAME).split(os.sep) for location in locations]
    for end in (0, -1):
        while all(len(path) > 1 and path[end] == paths[0][end] for path in paths):
            paths = [path[1:] if end == 0 else path[:-1] for path in paths]
    names = ["/".join(path) for path in paths]
    return [f"{name} #{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
