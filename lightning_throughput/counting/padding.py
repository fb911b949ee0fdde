"""Finds the padding of rows that have no mask: a run of one id, at the end or the start, that is not scored."""

from collections import Counter
from typing import NamedTuple

import numpy as np

# With nothing else to go by, a run must be this long, and its id nowhere else, to be more than chance.
_TELLING_RUN = 3


class Targets(NamedTuple):
    """What the loss scores, as [rows, width] or one column less."""

    ids: np.ndarray
    is_scored: np.ndarray


class PaddingFinder:
    """Remembers the pad ids that it has seen, so that later runs of one or two are known for padding too."""

    def __init__(self, pad_token_id: int | None) -> None:
        self._pad_token_id = pad_token_id
        self.known_ids: set[int] = set()
        self._unscored_ends: Counter[int] = Counter()  # the tokens of all such runs so far, by id
        self._all_unscored_ends = 0
        self._left_pad_id: int | None = None

    def learn(self, ids: np.ndarray, is_real: np.ndarray | None) -> None:
        """From a batch's whole rows, since what the step cuts from them may have too little padding to tell."""
        if is_real is None:
            self.real_tokens(ids, None, has_documents=False)
            return
        hidden = np.unique(ids[~is_real]).tolist()
        if len(hidden) == 1 and hidden[0] not in ids[is_real]:
            self.known_ids.add(hidden[0])
            if not is_real[:, 0].all():
                self._left_pad_id = hidden[0]

    def by_pad_token_id(self, ids: np.ndarray) -> np.ndarray | None:
        """Only the ends of a row are padding: the same id inside it is an end-of-text token."""
        if self._pad_token_id is None:
            return None
        is_other = ids != self._pad_token_id
        others_so_far = is_other.cumsum(-1)
        return (others_so_far > 0) & (is_other | (others_so_far < others_so_far[:, -1:]))

    def by_positions(self, positions: np.ndarray, ids: np.ndarray | None) -> np.ndarray | None:
        """A packed row is filled up with position 0, which would otherwise read as documents of one token."""
        if positions[:, -1].all():
            return None
        is_filler = positions == 0
        if ids is not None:
            is_filler &= ids == ids[:, -1:]
        run = _trailing_run(is_filler)
        is_pad = run.sum(1) >= 2
        if ids is not None:
            self.known_ids.update(ids[run.sum(1) >= _TELLING_RUN, -1].tolist())
            is_pad |= np.isin(ids[:, -1], list(self.known_ids))
        return ~(run & is_pad[:, None]) if is_pad.any() else None

    def real_tokens(self, ids: np.ndarray, targets: Targets | None, has_documents: bool) -> np.ndarray | None:
        """None if there is no padding."""
        if self._pad_token_id is not None:
            return self.by_pad_token_id(ids)
        if self._left_pad_id is None:
            self._left_pad_id = self._find_left_pad_id(ids, targets)
        real = self._without_trailing_run(ids, targets, has_documents)
        if self._left_pad_id is None:
            return real
        after_padding = ~_leading_run(ids == self._left_pad_id)
        return after_padding if real is None else real & after_padding

    def _find_left_pad_id(self, ids: np.ndarray, targets: Targets | None) -> int | None:
        """Prompts that begin alike are no padding, so the runs must differ in length."""
        if ids.shape[1] <= _TELLING_RUN or (targets and targets.is_scored[:, 0].all()):
            return None
        if not (ids[:, :_TELLING_RUN] == ids[:, :1]).all(1).any():
            return None
        lengths = _leading_run(ids == ids[:, :1]).sum(1)
        row = lengths.argmax()
        pad_id, runs = int(ids[row, 0]), np.where(ids[:, 0] == ids[row, 0], lengths, 0)
        if runs.min() == runs.max() or (targets and targets.is_scored[row, 0]):
            return None
        is_nowhere_else = runs.max() < ids.shape[1] and np.count_nonzero(ids == pad_id) == runs.sum()
        return pad_id if pad_id in self.known_ids or (is_nowhere_else and np.count_nonzero(runs) > 1) else None

    def _without_trailing_run(self, ids: np.ndarray, targets: Targets | None, has_documents: bool) -> np.ndarray | None:
        if ids.shape[1] < 2:
            return None if targets and targets.is_scored.all() else ~np.isin(ids, list(self.known_ids))
        if targets and _all_last_tokens_are_scored(ids, targets):
            return None
        run = ids == ids[:, -1:]
        predicts_next_token = False
        if targets:
            is_used, predicts_next_token = _used_by_loss(ids, targets)
            run &= ~is_used
        run = _trailing_run(run)
        run_lengths = run.sum(1)
        tokens_by_id: Counter[int] = Counter()
        for last_id, length in zip(ids[:, -1].tolist(), run_lengths.tolist()):
            tokens_by_id[last_id] += length
        known = [token for token in tokens_by_id if token in self.known_ids]
        pad_id = max(known or tokens_by_id, key=tokens_by_id.__getitem__)
        ends_in_pad = ids[:, -1] == pad_id
        if not known:
            runs = run_lengths[ends_in_pad]
            is_telling = _TELLING_RUN <= runs.max() < ids.shape[1] and np.count_nonzero(ids == pad_id) == runs.sum()
            # A language model scores every real token at the end of a row, unless it is a document of its own, or
            # the row is cut off in a prompt. Such ends differ from row to row, and padding does not.
            self._unscored_ends.update(tokens_by_id)
            self._all_unscored_ends += tokens_by_id.total()
            is_usual_end = 2 * self._unscored_ends[pad_id] > self._all_unscored_ends
            if not is_telling and not (predicts_next_token and runs.max() > has_documents and is_usual_end):
                return None
            if is_telling:
                self.known_ids.add(pad_id)
        return ~(run & ends_in_pad[:, None])


def _all_last_tokens_are_scored(ids: np.ndarray, targets: Targets) -> bool:
    """The usual case in pre-training, and quick to tell."""
    before_last = ids.shape[1] - 2
    is_predicted = targets.is_scored[:, before_last] & (targets.ids[:, before_last] == ids[:, -1])
    return bool(is_predicted.all() or (targets.ids.shape == ids.shape and targets.is_scored[:, -1].all()))


def _used_by_loss(ids: np.ndarray, targets: Targets) -> tuple[np.ndarray, bool]:
    """Which tokens are scored, or predicted by the position before; and whether the targets are the tokens."""
    columns = ids.shape[1] - 1
    is_scored = targets.is_scored[:, :columns]
    is_predicted = is_scored & (targets.ids[:, :columns] == ids[:, 1:])
    is_copy = is_scored & (targets.ids[:, :columns] == ids[:, :columns])  # labels that the model will shift
    is_used = np.zeros(ids.shape, bool)
    is_used[:, : targets.is_scored.shape[1]] = targets.is_scored
    if is_scored.any() and np.array_equal(is_copy, is_scored):
        return is_used, True
    predicts_next_token = bool(is_scored.any()) and np.array_equal(is_predicted, is_scored)
    if predicts_next_token:  # or else a tag equals the next id only by chance
        is_used[:, 1:] |= is_predicted
    return is_used, predicts_next_token


def _leading_run(flags: np.ndarray) -> np.ndarray:
    return np.logical_and.accumulate(flags, axis=1)


def _trailing_run(flags: np.ndarray) -> np.ndarray:
    return _leading_run(flags[:, ::-1])[:, ::-1]
