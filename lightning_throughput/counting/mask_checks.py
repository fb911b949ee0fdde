"""Checks a mask's name against the ids of an observed step. Libraries disagree on whether true marks padding."""

import numpy as np

from lightning_throughput.counting.grid import is_triangle, read_mask
from lightning_throughput.counting.model_calls import IdsCall
from lightning_throughput.counting.names import Text
from lightning_throughput.counting.padding import PaddingFinder
from lightning_throughput.counting.text import Source, read_text_now

_OPPOSITES = {"plain": "inverted", "inverted": "plain", "square": "inverted square", "inverted square": "square"}
_SMALLEST_TELLING_TRIANGLE = 5


class MaskChecks:
    """For the masks of batches, or for those among a model's arguments."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, int], str] = {}  # by name and number of axes. Empty for what is no mask

    def corrected(self, text: Text) -> Text:
        kind = self._kinds.get((text.mask.name, text.mask.ndim)) if text.mask else None
        if kind is None:
            return text
        return text._replace(mask=text.mask if kind else None, mask_kind=kind)

    def learn(self, source: Source) -> None:
        """From a text that has been corrected so far. This waits for the device."""
        mask, kind = source.text.mask, source.text.mask_kind
        if mask is None or source.text.ids is None or kind not in (*_OPPOSITES, "lengths"):
            return
        text = read_text_now(source, with_ids=True)
        marked, _ = read_mask(text, None)
        if text.ids is None or marked is None or marked.shape != text.ids.array.shape:
            return
        ids, is_real = text.ids.array, marked != 0
        if kind == "lengths":
            if _is_padded_otherwise(ids, is_real):
                self._kinds[mask.name, mask.ndim] = ""
        elif _differ(ids[~is_real]):
            if _is_causal(is_real):
                self._kinds[mask.name, mask.ndim] = ""
            elif _is_reversed(ids[is_real], is_usual_mask=(mask.name, kind) == ("attention_mask", "plain")):
                self._kinds[mask.name, mask.ndim] = _OPPOSITES[kind]


def learn_pad_id(source: Source, calls: list[IdsCall], padding: PaddingFinder) -> None:
    """If the model gets other rows than the batch's, to which its mask may not apply. This waits for the device."""
    ids = source.text.ids
    if ids is None or source.text.mask_kind not in ("", "plain", "inverted", "lengths"):
        return
    if any(call.ids.shape != ids.shape for call in calls):
        text = read_text_now(source, with_ids=True)
        marked, _ = read_mask(text, None)
        assert text.ids
        padding.learn(text.ids.array, None if marked is None else marked != 0)


def _differ(ids: np.ndarray) -> bool:
    return ids.size > 1 and ids.min() != ids.max()


def _is_reversed(kept_ids: np.ndarray, is_usual_mask: bool) -> bool:
    """It keeps only one id, or nothing. An `attention_mask` that keeps next to nothing may be a small batch's."""
    return not _differ(kept_ids) and (kept_ids.size > 2 or not is_usual_mask)


def _is_causal(is_real: np.ndarray) -> bool:
    """One of [width, width] passes for padding if the batch has as many rows."""
    return len(is_real) >= _SMALLEST_TELLING_TRIANGLE and (is_triangle(is_real) or is_triangle(~is_real))


def _is_padded_otherwise(ids: np.ndarray, is_real: np.ndarray) -> bool:
    """Then these are the lengths of something else, such as each row's answer."""
    by_ids = PaddingFinder(None).real_tokens(ids, None, has_documents=False)
    return by_ids is not None and np.median(abs(by_ids.sum(1) - is_real.sum(1))) > 1
