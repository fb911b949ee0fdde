"""TensorBoardLogger writes an event for each scalar. One event for our whole row takes a tenth of the time."""

from collections.abc import Container
from typing import Any


def write_one_event(logger: Any, row: dict[str, float], step: int, leave_out: Container[str] = ()) -> bool:
    """Returns False, having done nothing, for any logger whose `log_metrics` is not TensorBoardLogger's own."""
    is_plain = type(logger).log_metrics.__qualname__ == "TensorBoardLogger.log_metrics" and not logger._prefix
    if not is_plain or "torch" not in type(logger.experiment).__module__:
        return False
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary()
    for key, value in row.items():
        if key not in leave_out:
            summary.value.add(tag=key, simple_value=value)
    logger.experiment._get_file_writer().add_summary(summary, step)
    return True
