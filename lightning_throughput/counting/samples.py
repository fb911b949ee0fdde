"""How many examples a batch holds. Its shapes propose several answers, and the evidence chooses among them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lightning_throughput.counting.fields import IDS_NAME, ITEMS, PLAIN_LIST, STATED_SIZE, VIDEO_NAME, Field, Path
from lightning_throughput.counting.hints import Hints

_CHANNELS = (1, 3, 4)
_WIDEST_PICTURE = 4  # times its height. Anything longer is a sequence


class SampleRule(NamedTuple):
    """The number of samples follows from one axis of one field."""

    pattern: Path
    axis: int = 0
    plus: int = 0
    rows_each: int = 1
    is_one: bool = False  # the whole batch is one example
    is_index: bool = False  # the field's values number the examples, so its shape says nothing

    def field_in(self, fields: list[Field]) -> Field:
        """A list has the same path as its stated size, which comes first."""
        return next(field for field in fields if field.pattern == self.pattern)

    def samples_in(self, fields: list[Field]) -> int:
        return 1 if self.is_one else self.field_in(fields).shape[self.axis] // self.rows_each + self.plus


WHOLE_LIST = SampleRule(())  # the batch is a list of examples


class ModelAxes(NamedTuple):
    """What an observed step showed of the axes of its batch."""

    leading_sizes: frozenset[int] = frozenset()  # of what the model's first layers received
    sequences: frozenset[tuple[int, int]] = frozenset()  # (rows, length), for attention and recurrences

    def is_time_first(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= 2 and self._ran(shape[1], shape[0]) and not self._ran(shape[0], shape[1])

    def confirm(self, rule: SampleRule, fields: list[Field]) -> bool:
        """The step may have put time first itself, and the first layer's leading size then says nothing."""
        if rule.axis:
            return False
        return rule.samples_in(fields) in self.leading_sizes or rule.field_in(fields).shape[:2] in self.sequences

    def is_one_row(self, field: Field) -> bool:
        """Of ids, from a loader that makes no batches."""
        return field.ndim == 1 and field.kind == "int" and self._ran(1, field.shape[0])

    def _ran(self, rows: int, length: int) -> bool:
        """Whether the model ran such rows, whole or less their last token. One token a row is generation."""
        return (rows, length) in self.sequences or (length > 2 and (rows, length - 1) in self.sequences)


def sample_rules(
    fields: list[Field], hints: Hints, axes: ModelAxes, by_values: Callable[[], SampleRule | None] = lambda: None
) -> list[SampleRule]:
    """The rules that fit all that is known, best first. There are none if the batch is ambiguous."""
    arrays = [field for field in fields if field.is_array and field.ndim]
    if certain := _certain_rule(fields, arrays, hints) or by_values():
        return [certain]
    if pairs := _stacked_pairs(arrays, hints, axes):
        return [SampleRule(pairs.pattern, rows_each=2)]
    if arrays and axes.is_one_row(arrays[0]) and not hints.batch_sizes:
        return [SampleRule(arrays[0].pattern, is_one=True)]
    if hints.stacked:
        return _rules_for_stacked_strings(fields, hints)
    likely = list(_likely_rules(fields, arrays))
    # That a batch is a pair, such as (x, y), is no evidence that it holds two examples.
    lists = [items for items in _lists(fields) if items.path or items.shape[0] > 2 or not likely]
    possible = [SampleRule(field.pattern) for field in [*arrays[:4], *lists]]
    grid = next((field for field in arrays if field.ndim > 1), None)
    if grid:
        possible.append(SampleRule(grid.pattern, axis=1))
    if grid and axes.is_time_first(grid.shape):
        likely.insert(0, SampleRule(grid.pattern, axis=1))
        axes = ModelAxes()  # the first layer's leading size is then the time
    rules = list(dict.fromkeys([*likely, *possible]))
    if confirmed := _of_the_loaders_size([*rules, *_unlikely_rules(fields, arrays)], fields, hints):
        return confirmed
    if _is_one_graph(arrays):
        return []
    # Where the items of a list differ in length, the first one's says nothing of the batch.
    ragged = {field.pattern for items in _lists(fields) for field in _ragged_members(items, arrays)}
    rules = [rule for rule in rules if rule.pattern not in ragged]
    likely = [rule for rule in likely if rule.pattern not in ragged]
    if not any(_has_label_for_each_item(items, fields) for items in _lists(fields)):
        confirmed = [rule for rule in rules if axes.confirm(rule, fields)]
    return confirmed[:1] or likely[:1]


def _stacked_pairs(arrays: list[Field], hints: Hints, axes: ModelAxes) -> Field | None:
    """Ids with twice the loader's rows, such as the chosen answers above the rejected."""
    ids = [field for field in arrays if field.name == "input_ids" and field.ndim == 2 and "*" not in field.pattern]
    if len(ids) != 1 or axes.is_time_first(ids[0].shape):
        return None
    rows = ids[0].shape[0]
    return ids[0] if rows / 2 in hints.batch_sizes and rows not in hints.batch_sizes else None


def may_be_pairs(ids: Field, hints: Hints) -> bool:
    """An epoch's last batch has fewer."""
    return ids.shape[0] % 2 == 0 and ids.shape[0] <= 2 * max(hints.batch_sizes)


def _of_the_loaders_size(rules: list[SampleRule], fields: list[Field], hints: Hints) -> list[SampleRule]:
    return [rule for rule in dict.fromkeys(rules) if rule.samples_in(fields) in hints.batch_sizes]


def _rules_for_stacked_strings(fields: list[Field], hints: Hints) -> list[SampleRule]:
    """torch's collator turns an example's own lists inside out, so only a list of strings has an item for each."""
    if hints.batch_sizes == {1}:
        return [SampleRule((), is_one=True)]
    lists = [field for field in fields if field.kind == PLAIN_LIST]
    rules = [SampleRule(field.pattern) for field in lists]
    if len({field.shape for field in lists}) == 1:
        return rules[:1]
    return _of_the_loaders_size(rules, fields, hints)


def _unlikely_rules(fields: list[Field], arrays: list[Field]) -> list[SampleRule]:
    """Only the loader's batch size can speak for these. A pair of arrays with the same rows is (x, y) even so."""
    is_x_and_y = [field.path for field in arrays] == [(0,), (1,)]
    lists = [] if is_x_and_y and arrays[0].shape[0] == arrays[1].shape[0] else _lists(fields)
    return [SampleRule(field.pattern) for field in fields if field in lists or field.kind == PLAIN_LIST]


def _certain_rule(fields: list[Field], arrays: list[Field], hints: Hints) -> SampleRule | None:
    for field in fields:
        if field.kind == STATED_SIZE:
            return SampleRule(field.pattern)
    if hints.stacked and arrays:
        return SampleRule(arrays[0].pattern)
    # Graphs, molecules and point clouds are laid end to end, with an index that tells them apart.
    indices = {field.name: field for field in arrays if field.kind == "int" and field.ndim == 1}
    most_rows = max((field.shape[0] for field in arrays), default=0)
    if "ptr" in indices:
        return SampleRule(indices["ptr"].pattern, plus=-1)
    if "offset" in indices and indices["offset"].shape[0] < most_rows:
        return SampleRule(indices["offset"].pattern)
    if "batch" in indices and indices["batch"].shape[0] not in hints.batch_sizes:
        return SampleRule(indices["batch"].pattern, is_index=True)
    return None


def _likely_rules(fields: list[Field], arrays: list[Field]) -> Iterator[SampleRule]:
    for items in _lists(fields):
        if _has_label_for_each_item(items, fields) or _holds_examples(items, arrays):
            yield SampleRule(items.pattern)
    if ids := [field for field in arrays if IDS_NAME.search(field.name)]:
        fewest = _with_fewest_rows(ids)
        yield SampleRule(fewest.pattern, is_one=fewest.ndim == 1)
    if pictures := [field for field in arrays if field.ndim >= 4]:
        yield SampleRule(pictures[0].pattern)
    voters = (
        [field for field in arrays if "*" not in field.pattern] or arrays or [field for field in fields if field.ndim]
    )
    if voters and 2 * Counter(field.shape[0] for field in voters)[voters[0].shape[0]] > len(voters):
        yield SampleRule(voters[0].pattern)


def _with_fewest_rows(ids: list[Field]) -> Field:
    """A query may have several passages, and a prompt several completions. A single row may be shared by all."""
    grids = [field for field in ids if field.ndim == ids[0].ndim == 2 and field.shape[0] > 1]
    fewer = [field for field in grids if ids[0].shape[0] % field.shape[0] == 0]
    return min(fewer, key=lambda field: field.shape[0], default=ids[0])


def _lists(fields: list[Field]) -> list[Field]:
    return [field for field in fields if field.kind == ITEMS and "*" not in field.pattern]


def _is_one_graph(arrays: list[Field]) -> bool:
    """Or many, with nothing to tell them apart."""
    return any(field.name == "edge_index" and field.ndim == 2 for field in arrays)


def _members(items: Field, arrays: list[Field]) -> list[Field]:
    return [field for field in arrays if field.path[: len(items.path)] == items.path]


def _ragged_members(items: Field, arrays: list[Field]) -> list[Field]:
    """Those whose first axis differs from item to item. A batch that is a pair may as well be two batches."""
    if not items.path and items.shape[0] <= 2:
        return []
    members = _members(items, arrays)
    lengths = Counter(pattern for pattern, _ in {(field.pattern, field.shape[0]) for field in members})
    return [field for field in members if lengths[field.pattern] > 1]


def _has_label_for_each_item(items: Field, fields: list[Field]) -> bool:
    """As a scalar inside it, or in an array beside the list."""
    if any(not field.ndim for field in _members(items, fields)):
        return True
    arrays = [field for field in fields if field.is_array and field.ndim]
    members = _members(items, arrays)
    other_sizes = {field.shape[0] for field in arrays if field not in members}
    return items.shape[0] in other_sizes and not any(field.shape[0] in other_sizes for field in members[:1])


def _holds_examples(items: Field, arrays: list[Field]) -> bool:
    """Whether a list has one example an item, as against the fields or views of a batch, such as (x, y)."""
    members = _members(items, arrays)
    if not members:
        return not arrays and (items.shape[0] > 4 or len(items.path) == 1)
    first = members[0]
    if first in _ragged_members(items, arrays):
        return True
    if first.ndim == 3 and _is_picture(first.shape):
        return True
    if first.ndim == 4:
        return bool(VIDEO_NAME.search(first.name))
    return first.ndim == 1 and bool(first.name or items.shape[0] > 2) and "*" in first.pattern


def _is_picture(shape: tuple[int, ...]) -> bool:
    for channels, sides, least in ((shape[0], shape[1:], 4), (shape[2], shape[:2], 16)):
        if channels in _CHANNELS and least <= min(sides) and max(sides) <= _WIDEST_PICTURE * min(sides):
            return True
    return False
