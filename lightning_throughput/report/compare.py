"""Several runs side by side, each with its ratio to the first."""

from collections.abc import Mapping, Sequence

from lightning_throughput.report.data import SummaryData
from lightning_throughput.report.text import account_of, causes_of, columns_of, devices_of, peak_of, table
from lightning_throughput.report.wording import ACCOUNT_ROWS, duration, layer_name, number

_LAYERS_SHOWN = 5
_LEAST_CHANGE = 0.02  # of the first run's step, for a layer to be shown

Rows = list[list[str]]


def compare(runs: Mapping[str, SummaryData]) -> str:
    summaries = list(runs.values())
    first_to_change = ["First to change", *(run.findings[0].cause if run.findings else "-" for run in summaries)]
    rows = [["", *runs], *_setups(summaries), *_figures(summaries)]
    for block in (_shares(summaries), _layers(summaries), [first_to_change]):
        if block:
            rows += [[""] * len(rows[0]), *block]
    lines = table(rows)
    if len({summary.setup.peak_flops for summary in summaries} - {None}) > 1:
        lines += ["", "The peaks differ, so compare FLOP/s: a faster run can have a lower MFU."]
    return "\n".join(lines)


def _setups(summaries: Sequence[SummaryData]) -> Rows:
    rows = [["device", *(devices_of(summary.setup) for summary in summaries)]]
    if any(summary.setup.peak_flops for summary in summaries):
        rows.append(["peak", *(peak_of(summary.setup).replace(" peak", "") for summary in summaries)])
    if any(summary.setup.precision for summary in summaries):
        rows.append(["precision", *(summary.setup.precision or "-" for summary in summaries)])
    if not all(summary.is_finished for summary in summaries):
        rows.append(["state", *("finished" if summary.is_finished else "unfinished" for summary in summaries)])
    return rows


def _figures(summaries: Sequence[SummaryData]) -> Rows:
    figures = columns_of(summaries)
    figures["throughput/device/flops_per_sec"] = "FLOP/s a device", number
    figures["throughput/device/useful_mfu"] = "useful MFU", "{:.2%}".format
    rows = []
    for key, (title, show) in figures.items():
        values = [summary.rates.get(key) for summary in summaries]
        if any(values):
            cells = ["-" if value is None else show(value) for value in values]
            rows.append([title, *_with_ratios(cells, values)])
    return rows


def _with_ratios(cells: list[str], values: Sequence[float | None]) -> list[str]:
    first = values[0]
    later = [
        f"{cell} ({value / first:.2f}x)" if value and first else cell for cell, value in zip(cells[1:], values[1:])
    ]
    return [cells[0], *later]


def _shares(summaries: Sequence[SummaryData]) -> Rows:
    rows = []
    for key in causes_of(summaries):
        shares = [account_of(summary).get(key) for summary in summaries]
        if any(share and share >= 0.0005 for share in shares):
            rows.append(
                [f"  {ACCOUNT_ROWS.get(key, key)}", *("-" if share is None else f"{share:.1%}" for share in shares)]
            )
    return [["Share of the time", *[""] * len(summaries)], *rows] if rows else []


def _layers(summaries: Sequence[SummaryData]) -> Rows:
    """Those whose time in a step changed most."""
    seconds = [_seconds_by_layer(summary) for summary in summaries]
    if not all(seconds):
        return []
    changes = {}
    for name in {name for layers in seconds for name in layers}:
        times = [layers.get(name, 0.0) for layers in seconds]
        changes[name] = max(times) - min(times)
    least = _LEAST_CHANGE * summaries[0].rates["time/step_sec"]
    changed = sorted((name for name in changes if changes[name] >= least), key=lambda name: (-changes[name], name))
    rows = []
    for name in changed[:_LAYERS_SHOWN]:
        values = [layers.get(name) for layers in seconds]
        cells = ["-" if value is None else duration(value) for value in values]
        rows.append([f"  {layer_name(name)}", *_with_ratios(cells, values)])
    return [["Layers that changed, time a step", *[""] * len(summaries)], *rows] if rows else []


def _seconds_by_layer(summary: SummaryData) -> dict[str, float]:
    """A layer's share is of forward and backward, so we need their time in a measured step."""
    shares, step = summary.breakdown, summary.rates.get("time/step_sec")
    passes = sum(shares.get(key, 0) for key in ("compute", "padding", "recompute"))
    rest = sum(shares.get(key, 0) for key in ("optimizer", "data_wait", "rank_wait", "communication", "other"))
    if not step or not passes:
        return {}
    return {layer.name: layer.share * step * passes / (passes + rest) for layer in summary.modules if layer.share}
