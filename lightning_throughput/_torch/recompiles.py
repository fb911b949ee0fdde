"""Why `torch.compile` compiled a function again."""

import re


def failed_guards() -> dict[str, list[str]]:
    """For each function in this process, the reason for each of its recompilations."""
    from torch._dynamo.utils import guard_failures

    reasons: dict[str, list[str]] = {}
    for code, failures in list(guard_failures.items()):
        reasons.setdefault(code.co_name, []).extend(_plain(str(failure)) for failure in failures)
    return reasons


def _plain(reason: str) -> str:
    """The first line, without the graph's number before it and the source line after it."""
    first_line = reason.strip().partition("\n")[0]
    return re.sub(r"^\d+/\d+: ", "", first_line).partition("  #")[0].partition(". Guard failed")[0].strip()
