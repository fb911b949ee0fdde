"""Draws runs for a slide: where their time went, and their throughput and MFU curves."""

from typing import Any, BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import account_of, causes_of, units_with_rates
from lightning_throughput.report.wording import ACCOUNT_ROWS, layer_name, number, shortened, spoken
from lightning_throughput.units import rate_key

# Pauses in greys, waiting in reds and purples, waste in oranges, overheads in greens, and arithmetic in blues.
_COLOURS = {
    **{"warmup": "#c9ced4", "observation": "#e4e7ea", "compile": "#8b939c", "validation": "#6f7a85"},
    **{"checkpoint": "#48525c", "data_wait": "#c8403b", "rank_wait": "#8e4a9e", "communication": "#c49ad0"},
    **{"other": "#e9a3a0", "optimizer": "#3f7f66", "host": "#7a5c3e", "recompute": "#b5791a", "padding": "#e8892b"},
    **{"memory_bound": "#9ccbb4", "slow_matmuls": "#a9cbec", "below_peak": "#a9cbec", "matmuls": "#1f5fa8"},
    **{"compute": "#1f5fa8", "useful": "#1f5fa8", "slowdown": "#7d1f1c"},
}
_PALE = {"warmup", "observation", "communication", "other", "memory_bound", "slow_matmuls", "below_peak"}
_LAYERS_SHOWN = 4
_LINES = ("#c8403b", "#e8892b", "#1f5fa8", "#5d8f7b", "#8e4a9e", "#55606b")


def plot(runs: dict[str, RunSummary], file: str | BinaryIO) -> None:
    runs = {name.replace("$", r"\$"): summary for name, summary in runs.items()}  # a name is text, not mathtext
    first = next(iter(runs.values()))
    units = [unit for unit in units_with_rates(first) if all(_has_curve(run, unit) for run in runs.values())]
    curves = {rate_key(unit): f"{spoken(unit).capitalize()} a second" for unit in units[:1]}
    if any("throughput/device/mfu" in summary.rates for summary in runs.values()):
        curves["throughput/device/mfu"] = "MFU"
    has_layers = any(layer.share for layer in first.modules)
    figure = Figure(figsize=(12.8, 7.2), dpi=125, layout="constrained")
    # Each half is laid out alone, so that the width of one's legend does not squeeze the other.
    halves: Any = figure.subfigures(2, height_ratios=(min(0.9 + 0.2 * len(runs), 2), 1.6))
    top, bottom = halves
    _draw_account(top.subplots(), runs)
    panels = bottom.subplots(1, len(curves) + has_layers or 1, squeeze=False)[0]
    for axes, (key, title) in zip(panels, curves.items()):
        _draw_curves(axes, runs, key, title)
    if has_layers:
        _draw_layers(panels[-1], first, next(iter(runs)) if len(runs) > 1 else None)
    elif not curves:
        panels[0].set_axis_off()
    figure.get_layout_engine().set(w_pad=0.2, h_pad=0.1)  # type: ignore[union-attr, call-arg]
    figure.savefig(file)


def _has_curve(summary: RunSummary, unit: str) -> bool:
    return any(rate_key(unit) in point for point in summary.curve)


def _draw_account(axes: Any, runs: dict[str, RunSummary]) -> None:
    starts = [0.0] * len(runs)
    for key in causes_of(runs.values()):
        shares = [account_of(summary).get(key, 0) for summary in runs.values()]
        if max(shares) >= 0.005:
            label = ACCOUNT_ROWS.get(key, key)
            bars = axes.barh(list(runs), shares, left=starts, color=_COLOURS.get(key), label=label, edgecolor="white")
            labels = [f"{share:.0%}" if share >= 0.035 else "" for share in shares]
            axes.bar_label(bars, labels, label_type="center", color="black" if key in _PALE else "white", size=13)
        starts = [start + share for start, share in zip(starts, shares)]
    axes.set(xlim=(0, 1), xticks=[])
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=13)
    has_peak = all("useful" in summary.account for summary in runs.values())
    title = "Where the time went" + (", from the peak down to useful work" if has_peak else "")
    axes.set_title(title, loc="left", size=17, weight="bold")
    axes.legend(
        loc="upper left", bbox_to_anchor=(0, 0), ncols=5, frameon=False, fontsize=11, handlelength=1, columnspacing=1.2
    )


def _draw_layers(axes: Any, summary: RunSummary, run_name: str | None) -> None:
    """Each name stands above its bar, since names are long."""
    layers = [(layer, layer.share) for layer in summary.modules[:_LAYERS_SHOWN] if layer.share]
    for row, (layer, share) in enumerate(layers):
        axes.barh(row, share, height=0.3, color="#1f5fa8")
        name = shortened(layer_name(layer.name), 38)
        axes.text(0, row - 0.2, name, size=10, va="bottom", parse_math=False, in_layout=False)
        mfu = "" if layer.mfu is None else f", MFU {layer.mfu:.0%}"
        axes.text(share, row, f" {share:.0%}{mfu}", size=10, va="center", in_layout=False)
    axes.set(xlim=(0, layers[0][1] * 1.7), ylim=(_LAYERS_SHOWN - 0.6, -0.7), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    axes.set_xlabel("of forward and backward" + (f" ({run_name})" if run_name else ""), size=12, loc="left")
    axes.set_title("Layers that cost most", loc="left", size=17, weight="bold")


def _draw_curves(axes: Any, runs: dict[str, RunSummary], key: str, title: str) -> None:
    is_share, top = key.endswith("mfu"), 0.0
    colours = _LINES if len(runs) > 2 else ("#c8403b", "#1f5fa8")[-len(runs) :]
    for index, (name, summary) in enumerate(runs.items()):
        if points := [(point["step"], point[key]) for point in summary.curve if key in point]:
            mean = summary.rates.get(key, points[-1][1])
            label = f"{f'{mean:.1%}' if is_share else number(mean)}  {name}"
            marker = "o" if len(points) < 20 else None
            axes.plot(*zip(*points), label=label, color=colours[index % len(colours)], linewidth=2.2, marker=marker)
            top = max(top, *(value for _, value in points))
    axes.set_ylim(0, top * 1.1 or 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1) if is_share else EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="y", color="#e6e8eb")
    axes.tick_params(length=0, labelsize=12)
    axes.set_xlabel("step", size=12)
    axes.set_title(title, loc="left", size=17, weight="bold")
    if top:
        axes.legend(
            loc="upper left",
            bbox_to_anchor=(-0.1, -0.25),
            ncols=2,
            frameon=False,
            fontsize=10,
            columnspacing=0.8,
            borderaxespad=0,
            handlelength=1,
        )
