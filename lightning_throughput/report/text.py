"""Summaries as text: plain ASCII within 80 columns, to read alike in a terminal, a notebook and a log file."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from lightning_throughput.report.data import Setup, SummaryData
from lightning_throughput.report.wording import ACCOUNT_ROWS, duration, layer_name, number, percent, shortened, spoken
from lightning_throughput.units import RESERVED_NAMES, rate_key

_WIDTH = 80
_BAR = 36  # characters for all of the time

# These keep a summary to one screen. Its fields hold everything.
_LEAST_ROW, _LEAST_PART = 0.01, 0.03
_PARTS_SHOWN, _LAYERS_SHOWN, _FINDINGS_EXPLAINED = 2, 3, 3

_UTILISATION = {"mfu": "MFU", "useful_mfu": "without padding", "hfu": "with recomputation", "mfu_palm": "PaLM-style"}


def _flop_rate(value: float) -> str:
    return f"{number(value, ' ')}FLOP/s"


def devices_of(setup: Setup) -> str:
    return f"{setup.devices} x {setup.device}" if setup.devices > 1 else setup.device


def peak_of(setup: Setup) -> str:
    return f"{setup.peak_source} peak {_flop_rate(setup.peak_flops)}" if setup.peak_flops else "no known peak"


def start_line(setup: Setup) -> str:
    return f"Throughput: {devices_of(setup)}, {peak_of(setup)}, FLOPs from {setup.flops_source}"


def _own_units(summary: SummaryData) -> list[str]:
    return [unit for unit in summary.totals if unit not in RESERVED_NAMES]


def units_with_rates(summary: SummaryData) -> list[str]:
    """The headline first."""
    units = dict.fromkeys([summary.headline, *_own_units(summary), "tokens", "loss_tokens", "frames", "samples"])
    return [unit for unit in units if rate_key(unit) in summary.rates]


def _speeds(summary: SummaryData) -> list[str]:
    return [f"{number(summary.rates[rate_key(unit)])} {spoken(unit)}/s" for unit in units_with_rates(summary)]


def one_line(summary: SummaryData) -> str:
    """Empty if the run was too short to time."""
    mfu = summary.rates.get("throughput/device/mfu")
    return ", ".join(_speeds(summary) + ([f"MFU {percent(mfu)}"] if mfu else []))


def render(summary: SummaryData) -> str:
    lines = ["-- Throughput summary ".ljust(_WIDTH, "-")]
    if not summary.is_finished:
        lines.append("This run is unfinished: it is still running, or it ended early.")
    for label, items in _facts(summary).items():
        lines += _labelled(label, items)
    if summary.benchmark:
        lines += ["", *_benchmark_table(summary)]
    for block in (_account(summary), _layers(summary), _findings(summary)):
        if block:
            lines += ["", *block]
    return "\n".join([*lines, "-" * _WIDTH])


def account_of(summary: SummaryData) -> dict[str, float]:
    """In the account's order. A file from the first release has only the breakdown."""
    shares = summary.account or summary.breakdown
    return {key: shares[key] for key in dict.fromkeys([*ACCOUNT_ROWS, *shares]) if key in shares}


def _account(summary: SummaryData) -> list[str]:
    shares = account_of(summary)
    if not shares:
        return []
    shown = {key: share for key, share in shares.items() if share >= _LEAST_ROW or key == "useful"}
    if "useful" not in shares:
        lines = ["Where the time went"]
    else:
        lines = ["Where the time went, from 100% of the peak down to useful work"]
    last = list(shown)[-1]
    for key, share in shown.items():
        rest = sum(shares.values()) - sum(shown.values())
        if key == last and rest >= 0.0005:
            lines.append(_row("all smaller parts", rest))
        lines.append(_row(ACCOUNT_ROWS.get(key, key), share))
        lines += _named_parts(summary.parts.get(key, {}))
    useful_mfu = summary.rates.get("throughput/device/useful_mfu")
    if useful_mfu is not None and last == "useful" and f"{useful_mfu:.1%}" != f"{shares[last]:.1%}":
        lines.append(f"    which is {useful_mfu:.1%} of the measured steps: the useful MFU")
    return lines


def _row(label: str, share: float) -> str:
    return f"  {label:<24}{share:>6.1%}  {'#' * round(share * _BAR)}".rstrip()


def _named_parts(parts: dict[str, float]) -> list[str]:
    named = [(name, share) for name, share in parts.items() if share >= _LEAST_PART][:_PARTS_SHOWN]
    if [name for name, _ in named] == ["the loader"]:
        return []
    return [f"    {share:.1%} {shortened(name, _WIDTH - 11)}" for name, share in named]


def _layers(summary: SummaryData) -> list[str]:
    layers = [layer for layer in summary.modules[:_LAYERS_SHOWN] if (layer.share or 0) >= _LEAST_ROW]
    if not layers:
        return []
    lines = ["Layers that cost most, of forward and backward"]
    names = [shortened(layer_name(layer.name), _WIDTH - 24) for layer in layers]
    width = max(24, *(len(name) + 1 for name in names))
    for name, layer in zip(names, layers):
        mfu = "" if layer.mfu is None else f"  MFU {layer.mfu:.0%}"
        lines.append(f"  {name:<{width}}{layer.share:>6.1%}{mfu}")
    return lines


def _findings(summary: SummaryData) -> list[str]:
    lines = ["What to change first"] if summary.findings else []
    for rank, finding in enumerate(summary.findings, 1):
        speedup = 1 + finding.gain
        bound = f"up to {speedup:.{2 if speedup < 10 else 0}f}x" if speedup < 100 else "perhaps over 100x"
        lines.append(f"  {rank}. {finding.cause}: {bound} as fast")
        if rank <= _FINDINGS_EXPLAINED:
            lines += _wrapped(finding.evidence, " " * 5) + _wrapped(finding.change, " " * 5)
    return lines + _wrapped(summary.verdict, "")


def _facts(summary: SummaryData) -> dict[str, list[str]]:
    rates, setup = summary.rates, summary.setup

    def shown(*figures: tuple[str, Callable[[float], str]]) -> list[str]:
        return [show(rates[key]) for key, show in figures if key in rates]

    mfu = rates.get("throughput/device/mfu")
    variants = {label: rates.get(f"throughput/device/{key}", mfu) for key, label in _UTILISATION.items()}
    utilisation = [percent(mfu)] if mfu else ["absent" + (" (see the warnings)" if summary.notes else "")]
    utilisation += [
        f"{percent(v)} {label}" for label, v in variants.items() if v and mfu and percent(v) != percent(mfu)
    ]
    ranks = shown(
        (
            "throughput/device/mfu_min",
            lambda low: f"MFU from {percent(low)} to {percent(rates['throughput/device/mfu_max'])}",
        )
    )
    if summary.slowest_rank is not None:
        ranks.append(f"slowest is rank {summary.slowest_rank} on {summary.slowest_host}")
    flops = shown(("throughput/device/flops_per_sec", lambda rate: f"{_flop_rate(rate)} a device"))
    if flops:
        flops.append(
            f"from {summary.observed_steps} observed steps" if summary.observed_steps else f"from {setup.flops_source}"
        )
        flops += [f"which stray by {summary.flops_spread:.1%} from the fit"] if summary.flops_spread >= 0.005 else []
    return {
        "Device": [devices_of(setup), peak_of(setup)],
        "Run": [
            f"{summary.steps:,} steps in {duration(summary.wall_seconds)}",
            f"{summary.measured_steps:,} measured",
            *shown(("time/step_sec", lambda seconds: f"{duration(seconds)} each")),
        ],
        "Before": _earlier_parts(summary),
        "Speed": _speeds(summary) if summary.measured_steps else ["absent: every step was warm-up or observed"],
        "MFU": utilisation if summary.measured_steps else [],
        "FLOPs": flops,
        "Ranks": ranks,
        "GPU": shown(
            ("gpu/peak_memory_gib", "{:.1f} GiB at most".format),
            ("gpu/power_watts", "{:,.0f} W".format),
            ("gpu/tokens_per_joule", lambda rate: f"{number(rate)} tokens/J"),
            ("gpu/energy_kwh", "{:.3g} kWh".format),
        ),
        "Seen": [
            f"{round(total, 1):,} {spoken(name)}"
            for name in (*_own_units(summary), "samples", "tokens", "padding_tokens", "loss_tokens", "frames")
            if (total := summary.totals.get(name))
        ],
    }


def _earlier_parts(summary: SummaryData) -> list[str]:
    parts = summary.earlier_parts
    if not parts:
        return []
    steps, seconds = (sum(part[key] for part in parts) for key in ("steps", "wall_seconds"))
    return [
        f"{steps:,} steps in {duration(seconds)}",
        f"in {len(parts)} earlier part{'s' * (len(parts) > 1)} of the run",
    ]


def _labelled(label: str, items: list[str]) -> list[str]:
    """Breaks lines between items only."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 3 <= _WIDTH:
            lines[-1] += f", {item}"
        elif lines:
            lines[-1:] = [lines[-1] + ",", " " * 8 + item]
        else:
            lines.append(f"{label:<8}{item}")
    return lines


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return [
        (row[0].ljust(first) + "".join(cell.rjust(w + 3) for cell, w in zip(row[1:], widths))).rstrip() for row in rows
    ]


def _count_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def columns_of(summaries: Sequence[SummaryData]) -> dict[str, tuple[str, Callable[[float], str]]]:
    """By logged key: a title, and how to show a value."""
    units = [unit for summary in summaries for unit in units_with_rates(summary) if unit != "loss_tokens"]
    return {
        **{rate_key(unit): (f"{spoken(unit)}/s", _count_rate) for unit in units},
        "throughput/device/mfu": ("MFU", "{:.2%}".format),
        "gpu/peak_memory_gib": ("peak memory", "{:.2f} GiB".format),
        "time/step_sec": ("step time", duration),
    }


def _benchmark_table(summary: SummaryData) -> list[str]:
    steps = summary.benchmark
    columns = {key: column for key, column in columns_of([summary]).items() if all(key in step for step in steps)}
    statistics: dict[str, Any] = {"mean": fmean, "std dev": stdev if len(steps) > 1 else None, "min": min, "max": max}
    rows = [["Benchmark", *(title for title, _ in columns.values())]]
    rows += [[f"  step {step['step']:.0f}", *(show(step[key]) for key, (_, show) in columns.items())] for step in steps]
    for name, statistic in statistics.items():
        if statistic:
            rows.append(
                [f"  {name}", *(show(statistic([s[key] for s in steps])) for key, (_, show) in columns.items())]
            )
    return table(rows)


def render_with_notes(summary: SummaryData) -> str:
    return "\n".join([render(summary), *(line for note in summary.notes for line in _wrapped(f"Warning: {note}", ""))])


def causes_of(summaries: Iterable[SummaryData]) -> list[str]:
    """The keys of their accounts, which differ with what was known of each run."""
    keys = dict.fromkeys(key for summary in summaries for key in account_of(summary))
    return [key for key in dict.fromkeys([*ACCOUNT_ROWS, *keys]) if key in keys]
