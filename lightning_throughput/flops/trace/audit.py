"""Checks that a step did nothing heavy unseen. What it finds, it prices from the layer's weight, or names as hidden."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_throughput._torch import autograd, operators
from lightning_throughput.flops.trace.functions import FunctionCall, Owed
from lightning_throughput.flops.trace.layers import Layers, operands_of
from lightning_throughput.flops.trace.lineage import Access, Lineage
from lightning_throughput.flops.trace.weights import Weight, is_weight_matrix
from lightning_throughput.flops.trace.work import Passes, Work

_OWED = "lightning_throughput"  # our key in an autograd node's metadata


class Audit:
    """`record(works, recomputed)` takes what it prices, `hidden` what it cannot, and `remarks` what it assumed."""

    def __init__(
        self, record: Callable[[Sequence[Work], bool], None], hidden: list[str], remarks: dict[str, str]
    ) -> None:
        self._record, self._hidden, self._remarks = record, hidden, remarks
        self.lineage = Lineage()
        self._layers = Layers(self.lineage.weights)
        self._stacks: dict[int, list[FunctionCall]] = defaultdict(list)  # by thread

    def running(self) -> list[FunctionCall]:
        """Outermost first."""
        return self._stacks[threading.get_ident()]

    def is_rerun(self, node: Any) -> bool:
        """Whether checkpointing is running a forward again. Inside a Function, only its start could tell."""
        if node is None:
            return False
        calls = self.running()
        return bool(calls and calls[-1].rerun) or autograd.is_rerunning_forward(node)

    def is_covered(self, rerun: bool) -> bool:
        """Whether a formula has priced what runs now."""
        return any(call.has_formula for call in self._enclosing(rerun))

    def follow(self, access: Access, node: Any, rerun: bool, independent: bool) -> bool:
        """Returns whether the operator or kernel took a weight matrix."""
        forward = node is None or rerun
        compiled = node is not None and node.name() == "CompiledFunctionBackward"
        effect = self.lineage.follow(access, forward or independent, trusts_blanks=forward or compiled)
        calls = self._enclosing(rerun)
        for call in calls:
            call.used |= effect.used
            call.storages.update(effect.fresh)
            if access.priced:
                call.largest_operand = max([call.largest_operand, *(x.numel() for x in access.reads)])
        if effect.blank is not None and not self.is_covered(rerun):
            if calls:
                calls[-1].blanks.append(effect.blank)
            if forward:
                self._layers.allocated(effect.blank, rerun)
        if effect.used and forward and (module := self._layers.running(rerun)):
            module.used |= effect.used
        return bool(effect.taken)

    def follow_activations(self, args: Any, kwargs: dict[str, Any], out: Any, node: Any) -> bool:
        """Returns False, having done nothing, unless the operator takes only activations, outside any Function."""
        if self.running() or autograd.function_of(node) is not None:
            return False
        reads = operators.tensors_in((args, kwargs) if kwargs else args)
        forward = node is None or autograd.is_rerunning_forward(node)
        return self.lineage.follow_activations(reads, operators.tensors_in(out), forward)

    def got_gradient(self, tensor: torch.Tensor) -> None:
        """If it is a weight, something in the step must have read it."""
        if is_weight_matrix(tensor):
            for weight in self.lineage.weights.among(tensor):
                weight.expected_by = weight.expected_by or "a kernel"

    def explained(self, inputs: list[torch.Tensor], node: Any, rerun: bool) -> None:
        """Something that has a price ran on these, or on copies of weights that were made out of our sight."""
        weights = {weight for tensor in inputs for weight in self.lineage.weights.among(tensor, spanning=True)}
        for call in self._enclosing(rerun):
            call.explained = True
            weights.update(call.weights)
        module = self._layers.running(rerun, with_weights=True) if node is None or rerun else None
        if module is not None:
            if not weights:
                weights.update(module.own, module.childrens)
            module.used |= weights
        _mark_used(weights)

    def unknown_kernel(self, name: str, access: Access, node: Any, rerun: bool) -> None:
        """A kernel with no price may have done heavy work. Within a Function, that one's end decides."""
        calls = self._enclosing(rerun)
        if calls and calls[-1].is_checked:
            calls[-1].unpriced.append(name)
        elif node is None or rerun:
            call = FunctionCall(name, rerun=rerun, unpriced=[name])
            self.describe(call, access.reads)
            self._check_forward(call, access.results + access.writes)
        else:
            self._hidden.append(name)

    def open(self, function: type, rerun: bool) -> FunctionCall:
        call = FunctionCall(function.__name__, function, is_checked=not self.is_covered(rerun), rerun=rerun)
        self.running().append(call)
        return call

    def describe(self, call: FunctionCall, inputs: list[torch.Tensor]) -> None:
        call.inputs = inputs
        call.module = self._layers.running(call.rerun, with_weights=True)
        activations = []
        for tensor in inputs:
            weights = self.lineage.weights.among(tensor, spanning=True)
            call.weights.update(dict.fromkeys(weights, tensor.requires_grad and torch.is_grad_enabled()))
            call.storages.update(map(operators.storage_of, operators.plain_parts(tensor)))
            if not weights:
                activations.append(tensor)
        call.activations = operands_of(activations)

    def price_by_formula(self, call: FunctionCall, passes: Passes) -> None:
        call.owed = Owed(passes)
        self._record(passes.forward, call.rerun)
        self._settle(call)

    def close_forward(self, outputs: list[torch.Tensor] | None, own_node: Any) -> None:
        call = self.running().pop()
        for outer in self.running():
            outer.storages.update(map(operators.storage_of, outputs or ()))
        if not call.is_checked:
            return
        owed = call.owed if call.has_formula else self._check_forward(call, outputs)
        nodes: list[Any] = [output.grad_fn for output in outputs or ()] if own_node is None else [own_node]
        for node in nodes:
            if autograd.function_of(node) is call.function:
                node.metadata[_OWED] = owed

    def open_backward(self, node: Any) -> None:
        call = FunctionCall(node.name(), is_backward=True)
        self.running().append(call)
        call.is_checked = _OWED in node.metadata
        call.owed = node.metadata.get(_OWED, call.owed)

    def close_backward(self) -> None:
        call = self.running().pop()
        if call.owed.passes is not None:
            self._record(call.owed.passes.backward, False)
            self._record(call.owed.passes.recomputed, True)
        elif call.is_checked and call.backward_hides_work():
            if call.owed.linear is not None and call.owed.layer and call.missing_gradients():
                self._record([call.owed.linear.work] * call.missing_gradients(), False)
                if not call.owed.forward_was_unseen:
                    self._remark(call.name, call.owed.layer)
            else:
                self._hidden.append(call.unpriced[0] if call.unpriced else call.name)

    def finish(self, model: torch.nn.Module | None) -> None:
        """What only the whole step can show."""
        weights = self.lineage.weights.by_identity
        for name, parameter in model.named_parameters() if model is not None else ():
            if id(parameter) in weights:
                weights[id(parameter)].name = name
        for module, weight, linear in self._layers.unseen_layers():
            if linear is None:
                self._hidden.append(_user_of(weight, f"a kernel in {module.name}"))
            else:
                self._record([linear.work], module.rerun)
                self._remark("an unknown kernel", module.name)
                module.used.add(weight)
                _mark_used([weight])
        for weight in weights.values():
            if weight.expected_by and not weight.read:
                self._hidden.append(_user_of(weight, weight.expected_by))

    def _check_forward(self, call: FunctionCall, outputs: list[torch.Tensor] | None) -> Owed:
        linear, layer = call.linear(outputs), call.owning_layer()
        if not call.forward_hides_work(outputs or []):
            self._note_weights(call, outputs or [])
            is_one_matmul = linear is not None and call.flops == linear.work.flops
            return Owed(linear=linear if is_one_matmul else None, layer=layer, forward_flops=call.flops)
        name = call.unpriced[0] if call.unpriced else call.name
        if linear is None or not layer or call.flops or len(call.unpriced) > 1:
            self._hidden.append(name)
            return Owed()
        self._record([linear.work], call.rerun)
        self._remark(name, layer)
        self._settle(call)
        return Owed(linear=linear, layer=layer, forward_was_unseen=True)

    def _note_weights(self, call: FunctionCall, outputs: list[torch.Tensor]) -> None:
        """For a call that seems to have hidden nothing."""
        if call.flops:
            _mark_used([weight for weight in call.weights if weight.packed])
        elif call.activations:  # then something in the step must read its weights
            for weight in call.weights:
                weight.expected_by = call.name
        else:  # it looked rows up in a weight, or rounded it
            for weight in call.weights:
                weight.read = True
                copies = [output for output in outputs if tuple(output.shape) == weight.shape]
                for copy in copies:
                    self.lineage.weights.note_written(operators.storage_of(copy), frozenset([weight]))
                weight.used |= not copies

    def _settle(self, call: FunctionCall) -> None:
        """The call has its price, so nothing around it should wonder about its weights or its memory."""
        _mark_used(call.weights)
        for blank in call.blanks:
            blank.written = True
        for outer in self.running():
            outer.used.update(call.weights)
        if call.module is not None:
            call.module.used.update(call.weights)

    def _enclosing(self, rerun: bool) -> list[FunctionCall]:
        """A backward that fetches a checkpointed tensor sets off a rerun, which is no part of that backward."""
        calls = self.running()
        return [call for call in calls if not call.is_backward] if rerun else calls

    def _remark(self, kernel: str, layer: str) -> None:
        self._remarks.setdefault(
            f"{layer} is priced from its weight and inputs",
            f"{kernel} has no formula, and is taken to be one matmul. If it does more, pass flops= or flops_per_token=",
        )


def _mark_used(weights: Any) -> None:
    for weight in weights:
        weight.read = weight.used = True


def _user_of(weight: Weight, user: str) -> str:
    return f"{user} (which uses the weight {weight.name or f'of shape {list(weight.shape)}'})"
