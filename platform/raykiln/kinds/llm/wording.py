"""The readers of text name the keys of a job, and a trained model's commands have other names for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from raykiln.errors import InputError, Problem
from raykiln.spec.files import RELATIVE_PATHS


@contextmanager
def naming_keys_as(spell: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(*(_reworded(each, spell) for each in error.problems)) from None


def _reworded(problem: Problem, spell: Callable[[str], str]) -> Problem:
    if problem.key == "context":
        return Problem(f"{spell('context')} {problem.message}")
    message = problem.message.removesuffix(f" {RELATIVE_PATHS}")
    for key in ("text_field", "encoding", "delimiter", "quotes"):
        message = message.replace(f"data.{key}", spell(key))
    return replace(problem, message=message, key="" if problem.key.startswith("data.files") else problem.key)
