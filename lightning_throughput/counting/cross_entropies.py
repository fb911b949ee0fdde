"""The cross-entropies among an observed step's operators. They show even without gradients, as in an evaluation."""

from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import operators

# The first three arrive whole only in inference mode.
_CROSS_ENTROPIES = ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss_forward", "nll_loss2d_forward")
_CTC_LOSSES = ("ctc_loss", "_ctc_loss", "_cudnn_ctc_loss")
_MASKINGS = ("mul", "mul_", "index", "masked_select", "masked_fill", "masked_fill_")


class CrossEntropy(NamedTuple):
    positions: int
    classes: int
    ignore_index: int
    is_scored: torch.Tensor | None  # None if weights, or a mask that was not seen, may have a say


class _Unreduced(NamedTuple):
    losses: torch.Tensor
    is_scored: torch.Tensor


class CrossEntropies:
    def __init__(self) -> None:
        self.found: list[CrossEntropy] = []
        self.target_lengths: torch.Tensor | None = None  # of a CTC loss, which is one over all alignments
        self._unreduced: _Unreduced | None = None  # of the last one, if no autograd graph will show its mask

    def note(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        name = operators.name_of(op)
        if name in _CROSS_ENTROPIES:
            self._add(operators.named_arguments(op, args, kwargs), operators.tensors_in(out)[0])
        elif name in _CTC_LOSSES:
            self.target_lengths = torch.as_tensor(operators.named_arguments(op, args, kwargs)["target_lengths"])
        elif self._unreduced and name in _MASKINGS:
            self._follow_mask(self._unreduced, operators.tensors_in(args), out, keeps="fill" not in name)

    def _add(self, arguments: dict[str, Any], losses: torch.Tensor) -> None:
        scores, targets = arguments["self"], arguments["target"]
        if targets.is_floating_point():
            return
        classes, ignored = scores.shape[min(scores.ndim - 1, 1)], arguments["ignore_index"]
        is_scored = targets != ignored if arguments["weight"] is None else None
        self._unreduced = None
        if is_scored is not None and not arguments["reduction"]:
            if not scores.requires_grad:
                self._unreduced = _Unreduced(losses, is_scored.reshape(-1))
            is_scored = None
        self.found.append(CrossEntropy(targets.numel(), classes, ignored, is_scored))

    def _follow_mask(self, last: _Unreduced, operands: list[torch.Tensor], out: torch.Tensor, keeps: bool) -> None:
        masks = [one for one in operands if operators.storage_of(one) != operators.storage_of(last.losses)]
        if len(operands) == 2 and len(masks) == 1 and masks[0].numel() == len(last.is_scored):
            is_scored = last.is_scored & ((masks[0].reshape(-1) != 0) == keeps)
            self.found[-1] = self.found[-1]._replace(is_scored=is_scored)
            self._unreduced = _Unreduced(out, is_scored)
