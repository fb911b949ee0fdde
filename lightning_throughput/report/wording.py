"""Numbers and names as people read them."""

from lightning_throughput.profiling.records import LOSS, STEP

# The label of each key of `summary.account`, in the order in which they are shown.
ACCOUNT_ROWS = {
    "warmup": "warm-up",
    "observation": "steps that we observed",
    "compile": "compiling again",
    "validation": "validation",
    "checkpoint": "checkpoints",
    "data_wait": "waiting for data",
    "rank_wait": "waiting for other ranks",
    "communication": "communication",
    "other": "outside the step",
    "optimizer": "the optimizer",
    "slowdown": "passes that grew slower",
    "host": "the host, in the step",
    "recompute": "recomputation",
    "padding": "padding",
    "memory_bound": "memory-bound operators",
    "slow_matmuls": "matmuls below the peak",
    "matmuls": "matmuls",  # if there is no peak
    "below_peak": "compute below the peak",  # if no step was timed
    "compute": "compute",  # if neither is known
    "useful": "useful work",
}


def number(value: float, space: str = "") -> str:
    """Three significant digits and an SI prefix."""
    for prefix in ("", "k", "M", "G", "T", "P", "E", "Z", "Y"):
        if abs(value) < 999.5:
            return f"{value:.3g}{space}{prefix}"
        value /= 1000
    return f"{value * 1e27:.3g}{space}"


def duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min"), (0.9995, "s")):
        if seconds >= size * (2 if size > 1 else 1):
            return f"{seconds / round(size):,.{3 if seconds / size < 999 else 6}g} {unit}"
    return f"{seconds * 1000:.3g} ms"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{share * 100:.2g}%"


def layer_name(name: str) -> str:
    """Two rows of `summary.modules` are no layers, and have plain words in place of their stored names."""
    return {LOSS: "the loss", STEP: "code outside any layer"}.get(name, name)


def shortened(name: str, width: int) -> str:
    """A dotted name says most at its end."""
    if len(name) <= width:
        return name
    end = name[3 - width :]
    return "..." + (end.partition(".")[2] or end)


def spoken(unit: str) -> str:
    return unit.replace("_", " ")
