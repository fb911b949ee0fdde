"""Collects what an observed step shows of its batch: the evidence that every reading of a batch is checked against."""

import math
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from lightning_throughput._torch import dispatch
from lightning_throughput.counting import snapshot
from lightning_throughput.counting.cross_entropies import CrossEntropy
from lightning_throughput.counting.embeddings import Embedding, declared_embedding
from lightning_throughput.counting.fields import Field, Path
from lightning_throughput.counting.head import HeadCall, logits_in, positions_and_width
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.mask_copies import MaskCopies
from lightning_throughput.counting.model_calls import IdsCall, IdsTap, ids_given_to
from lightning_throughput.counting.samples import ModelAxes
from lightning_throughput.counting.sharing import sample_of
from lightning_throughput.probes.layers import Layer

# The names of other embeddings.
NOT_TOKENS = re.compile(r"(^|_)pos|^wpe$|type|segment|relative|bias|time_?step", re.IGNORECASE)

_VOCABULARY_PADDING = 0.05  # a head may be wider than its embedding, or narrower, by this share
_LAYERS_AFTER_HEAD = 4  # such as a value head or an adapter


class ObservedOperators(NamedTuple):
    """What the operators of an observed step showed."""

    sequences: frozenset[tuple[int, int]] = frozenset()  # (rows, length) of each fused call
    lengths: frozenset[int] = frozenset()  # of attention that is written out as matmuls too
    keeps_to_documents: bool = False
    cross_entropies: tuple[CrossEntropy, ...] = ()
    target_lengths: torch.Tensor | None = None  # of a CTC loss
    pooled: frozenset[tuple[int, int]] = frozenset()  # (positions, width) of what was reduced to one vector a row
    matmul_widths: frozenset[int] | None = None  # of their results, or 0 if unknown. None if work was hidden
    unread: frozenset[Path] = frozenset()  # the patterns of the batch's fields that no observed step has read


class Witness(IdsTap):
    """A listener for the probes, during a step in which all layers have one."""

    def __init__(self, keeps_input_sample: bool) -> None:
        super().__init__()
        self.layers = range(sys.maxsize)
        self.mask_copies: MaskCopies = MaskCopies()
        self.operators = ObservedOperators()
        self.targets: list[torch.Tensor] = []  # of the step's losses
        self.called: dict[int, Layer] = {}
        self.embeddings: dict[int, Embedding] = {}  # by layer
        self.first_inputs: dict[str, tuple[int, ...]] = {}  # what the first weighted layer of each part received
        self.first_floats = 0  # how many numbers the first weighted layer of all received, if they were floats
        self.input_sample: snapshot.Snapshot | None = None
        self.input_elements = 0
        self.packs_sequences = False
        self.head_node: Any = None  # of the head's last call, in the autograd graph
        self.last_calls_by_token: list[HeadCall] = []  # of the last layer, if it gives some numbers for each token
        self.ends_with_a_lookup = False  # in a vocabulary, after the last layer
        self._lookup_nodes: dict[tuple[Layer, int], Any] = {}  # by the `id` of the ids
        self._keeps_input_sample = keeps_input_sample
        self._sequences: set[tuple[int, int]] = set()
        self._vocabularies: set[int] = set()
        self._widths: set[int] = set()  # of the embeddings
        self._head_calls: list[HeadCall] = []
        self._read_by_a_layer: HeadCall | None = None  # so it is a hidden layer, and that wide by chance
        self._among_other_outputs: set[HeadCall] = set()
        self._weighted_calls = 0
        self._ids_calls_before_a_layer = 0
        self._last_to_look_up: Any = None  # a frame of the stack

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        args, kwargs = self.mask_copies.in_arguments(layer, args, kwargs)
        embedding = declared_embedding(layer)
        if embedding:
            self._note_embedding(layer, embedding)
            self._keep_ids(layer, args, kwargs)
        if layer.is_compiled or (layer.weights and not embedding):
            self._ids_calls_before_a_layer = len(self.calls)
            self.ends_with_a_lookup = False
        self._stack.append((layer, args, kwargs))
        self.called[layer.index] = layer
        if args and isinstance(args[0], PackedSequence):
            self.packs_sequences = True
            self._sequences.add((int(args[0].batch_sizes[0]), len(args[0].batch_sizes)))  # they are on the CPU
        first = _first_tensor(args, kwargs)
        is_plain = first is not None and first.layout is torch.strided and not first.is_nested
        if first is not None and is_plain and (layer.weights or layer.is_compiled):
            self._note_input(layer, first)
        return True

    def looked_up(self, ids: torch.Tensor, embedding: Embedding, is_a_weight: bool) -> None:
        """An operator took rows of a matrix. A layer that does so with the ids it was given is an embedding too."""
        if not is_a_weight:  # a recommender may work out a vector for each item of its vocabulary first
            whole = next((one for one in self.embeddings.values() if one.vocabulary == embedding.vocabulary), None)
            if whole is None:
                return
            embedding = embedding._replace(pad_id=whole.pad_id)
        self.ends_with_a_lookup |= self.is_vocabulary(embedding.vocabulary)
        if not self._stack or self._stack[-1] is self._last_to_look_up:
            return
        layer, args, kwargs = frame = self._stack[-1]
        if not declared_embedding(layer) and ids_given_to(layer, args, kwargs) is ids:
            self._last_to_look_up = self._stack.pop()
            self._note_embedding(layer, embedding)
            self._keep_ids(layer, args, kwargs)
            self._stack.append(frame)

    def left(self, layer: Layer, output: Any) -> None:
        super().left(layer, output)
        if not torch.is_grad_enabled():
            return
        has_weights = bool(layer.weights or layer.is_compiled)
        self._weighted_calls += has_weights
        is_one_output = type(output) is torch.Tensor
        output = logits_in(output, layer)
        if type(output) is not torch.Tensor or not output.requires_grad or output.ndim < 2 or output.is_nested:
            return
        if self.calls and self.calls[-1].stack[-1][0] is layer and not layer.is_compiled:
            self._lookup_nodes[layer, id(self.calls[-1].ids)] = output.grad_fn
        _, width = positions_and_width(output, layer)
        is_hidden_state = self.is_hidden_width(width) and "head" not in layer.name
        if self.is_vocabulary(width) and not is_hidden_state:
            # A model with no layer for a head may multiply by its embedding's weight, and is then its own head.
            if has_weights or all(call.layer is layer for call in self.head_calls):
                self._head_calls.append(HeadCall(layer, self._weighted_calls, output))
                self.head_node = output.grad_fn
                if not is_one_output:
                    self._among_other_outputs.add(self._head_calls[-1])
        elif has_weights and is_one_output and (layer.is_compiled or not declared_embedding(layer)):
            self._note_last_call(layer, output)

    def end(self, operators: ObservedOperators, sums: list[Sum]) -> None:
        """After backward, which passes by the logits that compiled code returns beside its loss."""
        self.operators = operators
        self.targets = [target for one in sums for target in one.targets]
        passed_by = {call for call in self._among_other_outputs if call.gets_gradient is None}
        self._head_calls = [call for call in self._head_calls if call not in passed_by]

    @property
    def axes(self) -> ModelAxes:
        leading_sizes = frozenset(shape[0] for shape in self.first_inputs.values() if len(shape) > 1)
        return ModelAxes(leading_sizes, frozenset(self._sequences | self.operators.sequences))

    @property
    def sequence_lengths(self) -> set[int]:
        return {length for _, length in self.axes.sequences} | self.operators.lengths

    @property
    def head_calls(self) -> list[HeadCall]:
        """Those of the vocabulary head, which is among the last layers to run."""
        last = self._head_calls[-1] if self._head_calls else None
        if last is None or last is self._read_by_a_layer or last.order < self._weighted_calls - _LAYERS_AFTER_HEAD:
            return []
        is_predicted = any(self.is_vocabulary(loss.classes) for loss in self.operators.cross_entropies)
        if self.is_pooled(last) and not is_predicted:  # as SPLADE's is, to a weight for each word
            return []
        return [call for call in self._head_calls if call.layer is last.layer]

    @property
    def scored_positions(self) -> int:
        """Ignored ones too. Without gradients no head is followed, but the loss shows as much."""
        if self.head_calls:
            return sum(head.positions for head in self.head_calls)
        return sum(loss.positions for loss in self.operators.cross_entropies if self.is_vocabulary(loss.classes))

    @property
    def runs_a_recurrence(self) -> bool:
        return any(isinstance(layer.module, nn.RNNBase) for layer in self.called.values())

    @property
    def ignores_order(self) -> bool:
        """The model takes pictures one by one."""
        kinds = [layer.module for layer in self.called.values()]
        follows_time = self.sequence_lengths or any(isinstance(module, (nn.Conv1d, nn.Conv3d)) for module in kinds)
        return any(isinstance(module, nn.Conv2d) for module in kinds) and not follows_time

    def node_of(self, call: IdsCall) -> Any:
        """Of the embedding's output, in the autograd graph. None if it is frozen."""
        return self._lookup_nodes.get((call.layer, id(call.ids)))

    def ran_sequences_of(self, length: int) -> bool:
        """Whether attention or a recurrence ran along that length, perhaps with a class token in front."""
        return bool({length, length + 1} & self.sequence_lengths)

    def ran_rows_of(self, rows: int, length: int) -> bool:
        """Whether attention, a recurrence or a first layer received such rows, with their axes in any order."""
        shapes = [shape for shape in self.first_inputs.values() if len(shape) > 2]
        is_flattened = any(shape[:1] == (rows * length,) for shape in self.first_inputs.values())
        return length in self.sequence_lengths or is_flattened or any({rows, length} <= {*shape} for shape in shapes)

    def is_only_looked_up(self, ids: torch.Tensor) -> bool:
        """Whether they were embedded after the model's last layer, as the items that a recommender scores are."""
        before = self.calls[: self._ids_calls_before_a_layer]
        return bool(before) and not any(call.ids is ids for call in before)

    def leaves_unread(self, fields: Iterable[Field | None]) -> bool:
        """Whether there are such fields, and no observed step has read any of them."""
        patterns = [field.pattern for field in fields if field]
        return bool(patterns) and self.operators.unread.issuperset(patterns)

    def is_pooled(self, call: HeadCall) -> bool:
        return (call.positions, call.classes) in self.operators.pooled

    def is_hidden_width(self, size: int) -> bool:
        return size in self._widths

    def is_vocabulary(self, size: int) -> bool:
        return is_one_of(size, self._vocabularies)

    def may_score_vocabulary(self) -> bool:
        """A fused loss shows no head, but still multiplies by its weight."""
        widths = self.operators.matmul_widths
        return widths is None or 0 in widths or any(map(self.is_vocabulary, widths))

    def _note_embedding(self, layer: Layer, embedding: Embedding) -> None:
        self.embeddings[layer.index] = embedding
        if not NOT_TOKENS.search(layer.name.rpartition(".")[2]):
            self._vocabularies.add(embedding.vocabulary)
            self._widths.add(embedding.width)

    def _note_last_call(self, layer: Layer, output: torch.Tensor) -> None:
        calls = self.last_calls_by_token
        if calls and calls[0].layer is not layer:
            for call in calls:
                call.hook.remove()
            calls.clear()
        positions, _ = positions_and_width(output, layer)
        if any(len(call.ids) < positions <= call.ids.numel() for call in self.calls):
            calls.append(HeadCall(layer, self._weighted_calls, output))

    def _note_input(self, layer: Layer, tensor: torch.Tensor) -> None:
        if self._keeps_input_sample and not self.first_inputs:
            with dispatch.unwatched():
                self.input_sample, self.input_elements = snapshot.take(sample_of(tensor.detach())), tensor.numel()
        if not self.first_inputs and tensor.is_floating_point():
            self.first_floats = tensor.numel()
        last_head = self._head_calls[-1] if self._head_calls and tensor.requires_grad and tensor.ndim > 1 else None
        if last_head and last_head.classes in (tensor.shape[-1], positions_and_width(tensor, layer)[1]):
            self._read_by_a_layer = last_head
        self.first_inputs.setdefault(layer.part, tuple(tensor.shape))
        if tensor.ndim == 3 and isinstance(layer.module, (nn.RNNBase, nn.MultiheadAttention)):
            first, second, _ = tensor.shape
            self._sequences.add((first, second) if layer.module.batch_first else (second, first))
        elif tensor.ndim == 2 and isinstance(layer.module, (nn.RNNBase, nn.MultiheadAttention)):
            self._sequences.add((1, len(tensor)))
        elif tensor.ndim == 3 and isinstance(layer.module, nn.Conv1d):
            self._sequences.add((tensor.shape[0], tensor.shape[2]))


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if type(value) is torch.Tensor), None)


def is_one_of(size: int, vocabularies: set[int] | frozenset[int]) -> bool:
    return any(math.isclose(size, vocabulary, rel_tol=_VOCABULARY_PADDING) for vocabulary in vocabularies)
