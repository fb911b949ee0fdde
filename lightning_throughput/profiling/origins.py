"""Finds the layer, file and line that an operator came from, by walking up Python's frames."""

import os
import re
import sys
from functools import cache, lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import autograd, modules, timing
from lightning_throughput.profiling.records import LOSS, STEP, Origin

# A line in one of these packages is of no use to someone who wants to change their own code.
_LIBRARIES = {"torch", "lightning_throughput", "lightning", "pytorch_lightning", "lightning_utilities", "contextlib"}
# Above a frame of these lies only the call that started training.
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")

_LOSS_FUNCTION = re.compile(r"loss$|cross_entropy|kl_div", re.IGNORECASE)
_GENERATING_FUNCTION = re.compile(r"_*(generate|rollout)")


def layer_names(model: torch.nn.Module) -> dict[int, str]:
    """By the module's id. Numbered children that are all of one class are repeats, and share a name."""
    names = {id(model): STEP}

    def name_children(parent: torch.nn.Module, path: list[str]) -> None:
        children = modules.children(parent)
        classes = [type(modules.uncompiled(child)) for key, child in children.items() if key.isdigit()]
        are_repeats = len(classes) > 1 and len(set(classes)) == 1
        for key, child in children.items():
            if id(child) in names:
                continue
            if child is modules.uncompiled(parent):
                child_path = path
            else:
                child_path = [*path, "*" if are_repeats and key.isdigit() else key]
            names[id(child)] = LOSS if timing.is_loss(child) else ".".join(child_path) or STEP
            name_children(child, child_path)

    name_children(model, [])
    return names


class Origins:
    """In backward there are no frames to walk, so each autograd node is given the origin of its forward."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.names = layer_names(model)
        self._newest_node = autograd.nodes_created() - 1
        self._by_node: dict[int, Origin] = {}
        self._last_in_backward = Origin()

    def of_operator(self, node: Any) -> Origin:
        """`node` is the one whose backward is running, if any."""
        origin = self.here()
        if node is not None and origin.module == STEP:  # or else a layer is running again, for checkpointing
            # A node that only accumulates a weight's gradient has no number. It follows the weight's layer.
            origin = self._by_node.get(autograd.creation_order(node), self._last_in_backward)
            self._last_in_backward = origin
        newest = autograd.nodes_created() - 1
        if newest != self._newest_node:  # autograd makes an operator's node just before we hear of the operator
            self._by_node[newest], self._newest_node = origin, newest
        return origin

    def here(self, outside: torch.nn.Module | None = None) -> Origin:
        """Of the code that is running. The module `outside`, which is about to begin, does not count."""
        layer = place = None
        is_loss = is_generation = False
        may_be_generation = not torch.is_grad_enabled()
        frame: FrameType | None = sys._getframe(1)
        while frame:
            function = _describe(frame.f_globals.get("__name__") or "", frame.f_code.co_name)
            if function.is_above_the_step:
                break
            if layer is None:
                module = timing.module_called_in(frame)
                if module is not None and module is not outside:
                    layer = self.names.get(id(module))
                elif place is None and function.is_loss:
                    is_loss = True
            if place is None and function.is_users:
                place = f"{_short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
            if may_be_generation and function.generates:
                is_generation = True
            if layer and place and (is_generation or not may_be_generation):
                break
            frame = frame.f_back
        return Origin(LOSS if is_loss else layer or STEP, place, is_generation)


class _Function(NamedTuple):
    is_above_the_step: bool
    is_users: bool
    is_loss: bool
    generates: bool


@lru_cache(4096)
def _describe(source: str, name: str) -> _Function:
    """`source` is the function's Python module. Generated code has none."""
    is_in_library = not source or source.partition(".")[0] in _LIBRARIES
    return _Function(
        is_above_the_step=name == timing.STARTS_BACKWARD or source.startswith(_LOOPS),
        # Every operator on a tensor subclass passes through the same line of its `__torch_function__`.
        is_users=not is_in_library and not name.startswith("__torch_"),
        is_loss=bool(_LOSS_FUNCTION.search(name)),
        generates=bool(_GENERATING_FUNCTION.match(name)),
    )


@cache
def _short_path(file: str) -> str:
    """The last folder tells one `model.py` from another."""
    folder, name = os.path.split(file)
    return name if folder in ("", os.getcwd()) else f"{os.path.basename(folder)}/{name}"
