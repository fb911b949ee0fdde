"""Chooses how to count loss tokens, by checking each way against an observed step's gradient, or its cross-entropy."""

from collections import Counter

import numpy as np

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.head import HeadCall, gradients_of
from lightning_throughput.counting.reading import LossRule, Reading, count_loss_tokens
from lightning_throughput.counting.token_plan import TokenPlan
from lightning_throughput.counting.witness import Witness
from lightning_throughput.probes.layers import Layer

_TORCHS_IGNORE_INDEX = -100
_TO_CHECK: list[LossRule] = [rule for rule in LossRule if rule is not LossRule.GRADIENT]
_LABELS = (LossRule.CALL_LABELS, LossRule.BATCH_LABELS)
_NEED_NO_CHECK = (LossRule.GRAPH, *_LABELS)
_LEAST_SHARE_WITH_GRADIENT = 0.98  # in float16, the gradient of a position that is already learnt may underflow
_LEAST_SHARE_UNCLIPPED = 0.5  # a policy that is clipped more often than this is not learning


class LossRuleChoice:
    """Keeps the rules that every observed step has agreed with."""

    def __init__(self, ignore_index: int) -> None:
        self.rule = LossRule.BATCH_LABELS
        self.head: Layer | None = None  # if its gradient is to be followed at every step
        self.ignore_index = ignore_index  # of labels that are read by their names
        self._agreed: list[LossRule] | None = None  # None until a step has given evidence
        self._seemed_by_token: dict[frozenset[int], bool] = {}  # by the classes of a step's cross-entropies

    def learn_ignore_index(self, witness: Witness) -> None:
        """torch's default says nothing, since the step may have changed the labels to suit it."""
        losses = list(witness.operators.cross_entropies)
        if witness.may_score_vocabulary():  # any other loss is then a side task, with labels of its own
            losses = [loss for loss in losses if witness.is_vocabulary(loss.classes)]
        ignored = {loss.ignore_index for loss in losses}
        if len(ignored) == 1 and ignored != {_TORCHS_IGNORE_INDEX}:
            self.ignore_index = ignored.pop()

    def learn(
        self, reading: Reading, grids: list[Grid], witness: Witness, plan: TokenPlan, head_calls: list[HeadCall]
    ) -> None:
        """This waits for the device."""
        if self.rule is LossRule.GRADIENT:
            return
        counts = {rule: count_loss_tokens(reading, rule, grids, self.ignore_index) for rule in _TO_CHECK}
        possible = [rule for rule, count in counts.items() if count is not None]
        if _scores_a_target_many_times(head_calls, grids, reading.passes):
            self.rule = next((rule for rule in _LABELS if rule in possible), LossRule.UNKNOWN)
            return
        gets_gradient = list(map(snapshot.read_now, gradients_of(head_calls)))
        witnessed = sum(int(np.count_nonzero(positions)) for positions in gets_gradient)
        if plan.roles and not (plan.has_grad or head_calls or reading.sums):
            witnessed = _scored_by_cross_entropies(witness, grids)
        elif head_calls and not witness.head_calls:  # dropout may take all of a tagger's few logits out of the gradient
            witnessed = max(witnessed, _scored_by_cross_entropies(witness, grids))
        if not witnessed:
            if self._agreed is not None:
                return
            if self._fitted_by_chance(witness, has_sums=bool(reading.sums)):
                self.rule, self._agreed = LossRule.UNKNOWN, []
            else:
                self._choose_unchecked(possible, bool(head_calls), plan.ignores_labels)
            return
        may_lose_rows = any(one.may_lose_rows for one in reading.sums)
        if self._agreed and self.rule is LossRule.GRAPH and reading.sums and not may_lose_rows:
            return  # later steps would only add clipped tokens, which have no gradient either
        agreed = [rule for rule in possible if witnessed in (counts[rule], (counts[rule] or 0) * reading.passes)]
        reaches_all = bool(agreed) or all(positions.all() for positions in gets_gradient)
        # One score for each row is no loss on tokens beside a regulariser. It is a whole row's, as in a CRF.
        reaches_all &= any(one.targets or one.positions > grids[0].rows for one in reading.sums)
        counts_twice = _one_loss_scores_all(reading, witnessed) and (counts[LossRule.GRAPH] or 0) > witnessed
        if reading.sums and not counts_twice and _graph_agrees(reading, gets_gradient, witnessed, reaches_all):
            agreed.insert(0, LossRule.GRAPH)
        self._agreed = [
            rule for rule in agreed if self._agreed is None or rule in self._agreed or rule in _NEED_NO_CHECK
        ]
        if self._agreed:
            self.rule = self._agreed[0]
        elif head_calls and _shows_scored_tokens(head_calls, grids):
            self.rule, self.head = LossRule.GRADIENT, head_calls[0].layer
        else:
            self.rule = LossRule.UNKNOWN

    def _fitted_by_chance(self, witness: Witness, has_sums: bool) -> bool:
        """Whether the same losses have had as many positions as the tokens in one step, and not in another."""
        classes = frozenset(loss.classes for loss in witness.operators.cross_entropies)
        return bool(classes) and self._seemed_by_token.setdefault(classes, has_sums) != has_sums

    def _choose_unchecked(self, possible: list[LossRule], has_head: bool, ignores_labels: bool) -> None:
        """A fused loss shows no head. One that shows, and gets no gradient, scores nothing until the graph says so."""
        if has_head or LossRule.GRAPH in possible:
            self.rule = LossRule.GRAPH
        elif ignores_labels:
            self.rule = LossRule.NOTHING
        else:
            self.rule = next((rule for rule in _NEED_NO_CHECK if rule in possible), self.rule)


def _scored_by_cross_entropies(witness: Witness, grids: list[Grid]) -> int:
    """By those that are over tokens, and not over samples. 0 if they cannot tell."""
    rows, positions = sum(grid.rows for grid in grids), sum(grid.rows * grid.width for grid in grids)
    scored = 0
    for loss in witness.operators.cross_entropies:
        if witness.is_vocabulary(loss.classes) or rows < loss.positions <= positions:
            if loss.is_scored is None:
                return 0
            scored += int(np.count_nonzero(snapshot.read_now(loss.is_scored)))
    return scored


def _scores_a_target_many_times(head_calls: list[HeadCall], grids: list[Grid], passes: int) -> bool:
    """As for each alignment with the source, or each step ahead. The head's gradient then counts none of them."""
    positions = sum(grid.rows * grid.width for grid in grids if grid.is_target)
    return 0 < 2 * positions * passes <= sum(call.positions for call in head_calls)


def _shows_scored_tokens(head_calls: list[HeadCall], grids: list[Grid]) -> bool:
    """A transducer's head has more positions than there are tokens."""
    most = max(grid.rows * grid.width for grid in grids)
    return all(call.positions <= most and not call.may_underflow for call in head_calls)


def _one_loss_scores_all(reading: Reading, witnessed: int) -> bool:
    """The others then score some of its rows again, as that on the chosen answers of preference pairs does."""
    largest = max((np.count_nonzero(one.is_scored()) for one in reading.sums), default=0)
    return len({one.classes for one in reading.sums}) == 1 and largest == witnessed


def _graph_agrees(reading: Reading, gets_gradient: list[np.ndarray], witnessed: int, reaches_all: bool) -> bool:
    """A regulariser may reach all tokens, scored or not. A zero advantage leaves a whole row without gradient."""
    by_loss = [one.is_scored() for one in reading.sums]
    is_scored = np.concatenate(by_loss)
    scored = int(np.count_nonzero(is_scored))
    if witnessed >= _LEAST_SHARE_WITH_GRADIENT * scored:
        return witnessed <= scored or reaches_all
    if any(np.count_nonzero(one) == witnessed for one in by_loss):  # it has a head of its own, the last to run
        return True
    if any(one.may_lose_rows for one in reading.sums):
        return False
    if any(one.is_clipped for one in reading.sums) and witnessed >= _LEAST_SHARE_UNCLIPPED * scored:
        return True
    if len(gets_gradient) > 1 or gets_gradient[0].ndim != 2 or is_scored.size % len(gets_gradient[0]):
        return False
    witnessed_by_row = gets_gradient[0].sum(1)
    scored_by_row = is_scored.reshape(len(witnessed_by_row), -1).sum(1)
    return not Counter(witnessed_by_row[witnessed_by_row > 0].tolist()) - Counter(scored_by_row.tolist())
