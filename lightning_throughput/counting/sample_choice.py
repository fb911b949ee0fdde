"""Keeps a way to count samples for each form of batch, so that a small last batch is read like the others."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from lightning_throughput.counting.end_to_end import rule_by_values
from lightning_throughput.counting.fields import ITEMS, PLAIN_LIST, Field, form_of
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.samples import WHOLE_LIST, ModelAxes, SampleRule, may_be_pairs, sample_rules

_CACHED_FORMS = 256


class SampleChoice:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._rules: dict[Hashable, list[SampleRule]] = {}  # by form, best first
        self._witnessed: set[Hashable] = set()
        self._lists: dict[Hashable, Hashable] = {}  # from the form of a list's items to that of the first such list

    def learn(self, fields: list[Field], values: list[Any], axes: ModelAxes) -> bool:
        """From an observed step. Returns whether the rules may have changed."""
        form = form_of(fields)
        if (form in self._witnessed and self._rules.get(form)) or self._rule_of_a_short_batch(fields):
            return False
        by_values = partial(rule_by_values, fields, values, self._hints)
        self._rules[form] = sample_rules(fields, self._hints, axes, by_values)
        is_square = any(field.ndim > 1 and field.shape[0] == field.shape[1] for field in fields[:2])
        if not is_square:  # which tells nothing of the axes
            self._witnessed.add(form)
        return True

    def rule_for(self, fields: list[Field]) -> SampleRule | None:
        """None if the batch is ambiguous."""
        if rule := self._rule_of_a_short_batch(fields):
            return rule
        form = form_of(fields)
        rules = self._rules.get(form)
        if not rules:
            self._make_room()
            rules = sample_rules(fields, self._hints, ModelAxes())
        elif len(rules) > 1:
            # Several fitted the loader's batch size at first. One that now exceeds it did so by chance.
            rules = [rule for rule in rules if rule.samples_in(fields) <= max(self._hints.batch_sizes)] or rules
        elif rules[0].rows_each > 1 and not may_be_pairs(rules[0].field_in(fields), self._hints):
            rules = [rules[0]._replace(rows_each=1)]  # the first batch had twice the rows by chance
        self._rules[form] = rules
        if WHOLE_LIST in rules and _is_list(fields):
            self._lists.setdefault(_form_of_items(fields), form)
        return rules[0] if rules else None

    def _rule_of_a_short_batch(self, fields: list[Field]) -> SampleRule | None:
        """In an epoch's last batch another axis may have the loader's size, and a list may pass for a tuple."""
        hints, form = self._hints, form_of(fields)
        if _is_list(fields) and fields[0].shape[0] not in hints.batch_sizes:
            earlier = self._lists.get(_form_of_items(fields), form)
            if earlier != form and WHOLE_LIST in self._rules[earlier]:
                return WHOLE_LIST
        # What lies deeper belongs to one example, and may have any size.
        rules = [rule for rule in self._rules.get(form, ()) if len(rule.pattern) <= 1]
        if len(rules) < 2:
            return None
        return next((rule for rule in rules if rule.samples_in(fields) in hints.last_batch_sizes), None)

    def _make_room(self) -> None:
        if len(self._rules) >= _CACHED_FORMS:
            self._rules.clear()
            self._witnessed.clear()
            self._lists.clear()


def _is_list(fields: list[Field]) -> bool:
    return bool(fields) and not fields[0].path and fields[0].kind in (ITEMS, PLAIN_LIST)


def _form_of_items(fields: list[Field]) -> Hashable:
    return frozenset((field.pattern[1:], field.ndim, field.kind) for field in fields if field.is_array)
