"""A run's texts as others may see them: without the values of its job's variables."""

import os
from collections.abc import Mapping
from typing import Any

from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.spec.job import flatten
from raykiln.spec.secrets import WITHHELD, is_secret, secrets_in, without_secrets

_SHORTEST_SECRET = 4
_SHORTEST_VALUE = 8
"""A value such as INFO or 1 is also a word of the log."""
_FREE_TEXT = ("reason", "problems", "attempts", "plan", "warnings", "result")


class Withheld:
    """The driver masks the job's secrets. A run of an earlier release may have them among its variables."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        env = job.get("env") or {}
        given = {name: str(value) for name, value in (env.get("vars") or {}).items()}
        values = [value for name, value in given.items() if len(value) >= _SHORTEST_VALUE or is_secret(name, value)]
        values += [os.environ.get(name, "") for name in env.get("secrets") or ()]
        for _, value in flatten(job):
            for each in value if isinstance(value, list) else [value]:
                values += secrets_in(str(each))
        lines = {line.strip() for value in values for line in value.splitlines()}
        self._values = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len, reverse=True)

    @classmethod
    def of(cls, folder: RunFolder) -> "Withheld":
        return cls(folder.job_document().values)

    def from_text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, WITHHELD)
        return text

    def from_log(self, text: str) -> str:
        """Also what only looks like a secret, as the job may have changed since a line was written."""
        return "".join(map(without_secrets, self.from_text(text).splitlines(keepends=True)))

    def from_record(self, record: Record) -> Record:
        values = record.model_dump(mode="json")
        return Record.model_validate(values | {key: self._from_value(values[key]) for key in _FREE_TEXT})

    def _from_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._from_value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._from_value(each) for each in value]
        return self.from_log(value) if isinstance(value, str) else value
