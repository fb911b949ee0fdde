"""Chooses how to count loss tokens, by checking each way against the gradient that an observed step's head received."""

from collections import Counter

import numpy as np

from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.reading import LossRule, Reading, count_loss_tokens

_NEED_NO_CHECK = (LossRule.GRAPH, LossRule.CALL_LABELS, LossRule.BATCH_LABELS)
_LEAST_SHARE_WITH_GRADIENT = 0.98  # in float16, the gradient of a position that is already learnt may underflow


class LossRuleChoice:
    """Keeps the rules that every observed step has agreed with."""

    def __init__(self) -> None:
        self.rule = LossRule.BATCH_LABELS
        self._agreed: list[LossRule] | None = None  # None until a step has given evidence

    def learn(
        self,
        reading: Reading,
        grids: list[Grid],
        gets_gradient: list[np.ndarray],
        ignores_labels: bool,
        ignore_index: int,
    ) -> None:
        counts = {rule: count_loss_tokens(reading, rule, grids, ignore_index) for rule in LossRule}
        possible = [rule for rule, count in counts.items() if count is not None]
        witnessed = sum(int(np.count_nonzero(positions)) for positions in gets_gradient)
        if not witnessed:
            if self._agreed is None:
                self.rule = next((rule for rule in _NEED_NO_CHECK if rule in possible), self.rule)
                if ignores_labels and self.rule is not LossRule.GRAPH:
                    self.rule = LossRule.NOTHING
            return
        if self._agreed and self.rule is LossRule.GRAPH and reading.sums:
            return  # later steps would only add clipped tokens, which have no gradient either
        agreed = [rule for rule in possible if witnessed in (counts[rule], (counts[rule] or 0) * reading.passes)]
        if reading.sums and _graph_agrees(reading, gets_gradient, witnessed):
            agreed.insert(0, LossRule.GRAPH)
        self._agreed = [
            rule for rule in agreed if self._agreed is None or rule in self._agreed or rule in _NEED_NO_CHECK
        ]
        self.rule = self._agreed[0] if self._agreed else LossRule.UNKNOWN


def _graph_agrees(reading: Reading, gets_gradient: list[np.ndarray], witnessed: int) -> bool:
    """A regulariser may reach more positions than are scored. A zero advantage leaves a whole row without gradient."""
    by_loss = [one.is_scored() for one in reading.sums]
    is_scored = np.concatenate(by_loss)
    if witnessed >= _LEAST_SHARE_WITH_GRADIENT * np.count_nonzero(is_scored):
        return True
    if any(np.count_nonzero(scored) == witnessed for scored in by_loss):  # it has a head of its own, the last to run
        return True
    if len(gets_gradient) > 1 or gets_gradient[0].ndim != 2 or is_scored.size % len(gets_gradient[0]):
        return False
    witnessed_by_row = gets_gradient[0].sum(1)
    scored_by_row = is_scored.reshape(len(witnessed_by_row), -1).sum(1)
    return not Counter(witnessed_by_row[witnessed_by_row > 0].tolist()) - Counter(scored_by_row.tolist())
