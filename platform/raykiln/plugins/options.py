"""The `key=value` words of `predict` and `eval` are the parameters of a model's methods."""

import copy
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, create_model

from raykiln.errors import InputError
from raykiln.spec.document import Document
from raykiln.spec.job import flatten
from raykiln.spec.overrides import apply_overrides
from raykiln.spec.validation import AnySettings, validate_settings
from raykiln.spec.values import Settings, Text

Fields = Mapping[str, tuple[Any, Any]]
"""By key: its type, and its default or `...`."""


class _Options(Settings):
    model_config = ConfigDict(protected_namespaces=(), arbitrary_types_allowed=True)


def data_parameter(method: Callable[..., Any]) -> inspect.Parameter | None:
    """The first, unless it is a keyword alone."""
    first = next(iter(inspect.signature(method).parameters.values()), None)
    return None if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) else first


def fields_of(method: Callable[..., Any]) -> Fields:
    """The named parameters, but for the one that takes the data."""
    data = data_parameter(method)
    named = [
        each
        for each in inspect.signature(method).parameters.values()
        if each != data and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    # Not the method's own hints: the first parameter's type is often imported for the type checker alone.
    written = {each.name: Any if each.annotation is each.empty else each.annotation for each in named}
    scope = getattr(inspect.unwrap(getattr(method, "func", method)), "__globals__", {})
    hints = typing.get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)
    return {
        each.name: (_as_typed(hints[each.name]), ... if each.default is each.empty else each.default) for each in named
    }


def _as_typed(hint: Any) -> Any:
    """A number that is given for a text stays as it was spelled."""
    return Text if hint is str else Text | None if hint == str | None else hint


def choose(given: Mapping[str, Any], groups: Sequence[Fields]) -> list[dict[str, Any]]:
    """The checked values of the dotted keys, as the keyword arguments of each group that has them."""
    fields: dict[str, Any] = {name: field for group in groups for name, field in group.items()}
    if given and not fields:
        raise InputError.at(next(iter(given)), "unknown key. This model takes none here.")
    apply_overrides(document := Document({}), given)
    if missing := [name for name, (_, default) in fields.items() if default is ... and name not in document.values]:
        raise InputError.at(missing[0], f"is required. Add {missing[0]}=VALUE.")
    chosen = validate_settings(Document(document.values), create_model("Options", __base__=_Options, **fields))
    return [{name: getattr(chosen, name) for name in group if name in chosen.model_fields_set} for group in groups]


def with_changes(settings: type[AnySettings], values: Mapping[str, Any], changes: Mapping[str, Any]) -> AnySettings:
    """For a model that is scored under other settings of its job. A section of `changes` is merged key by key."""
    apply_overrides(document := Document(copy.deepcopy(dict(values))), dict(flatten(changes)))
    return validate_settings(Document(document.values), settings)
