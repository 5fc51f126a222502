"""What a run's page in MLflow shows: its params, tags, results and description, without its job's secrets."""

import contextlib
import json
import os
import pkgutil
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import default_storage, name_in_commands
from raykiln.runs.record import Record
from raykiln.spec.job import flatten
from raykiln.spec.secrets import WITHHELD, is_secret, secret_names, secrets_in, shareable, without_secrets
from raykiln.spec.values import noting_unused_keys
from raykiln.tracking.lineage import input_tags

DIR_TAG = "raykiln.dir"
_LONGEST_NAME, _LONGEST_VALUE = 250, 5000
_MOST_SETTINGS, _LONGEST_SETTING = 30, 100
_SHORTEST_SECRET = 4
_SHORTEST_VALUE = 8
"""A value such as INFO or 1 is also a word of the log."""
_FREE_TEXT = ("reason", "problems", "attempts", "plan", "warnings", "result")


def params_of(job: Mapping[str, Any], unused: Collection[str]) -> dict[str, str]:
    """The settings that the job uses. Of its variables, only the names."""
    values = shareable({key: value for key, value in job.items() if key != "tags"})
    if env := values.get("env"):
        env["vars"] = list(env.get("vars") or ())
    # A sweep's trials each have their own value for these.
    tuned = [key for key, _ in flatten((values.get("tune") or {}).get("space") or {})]
    left_out = tuple(f"{key}." for key in (*unused, *tuned))
    return {
        valid_name(key): spell(value)
        for key, value in flatten(values)
        if value not in (None, []) and not f"{key}.".startswith(left_out)
    }


def beside(settings: Mapping[str, str], logged: Mapping[str, str]) -> dict[str, str]:
    """The job's params and those that its program logged. Where both have a name, each keeps its value."""
    own = {key if settings.get(key, value) == value else f"logged.{key}": value for key, value in logged.items()}
    return {**own, **settings}


def unused_keys(entry: str, job: Mapping[str, Any]) -> set[str]:
    """Those that the kind would refuse if they were set, such as PPO's in a job that uses no PPO."""
    # The kind's package need not be installed where a run is synced.
    with noting_unused_keys() as keys, contextlib.suppress(ImportError, AttributeError, InputError, ValueError):
        pkgutil.resolve_name(entry).job.model_validate(job)
    return keys


def tags_of(record: Record, folder: RunFolder, job: Mapping[str, Any], settled: Mapping[str, Any]) -> dict[str, str]:
    tags: dict[str, Any] = {
        **shareable(job.get("tags") or {}),
        "mlflow.source.name": record.places.get("") or record.kind,
        "mlflow.source.type": "JOB",
        "mlflow.source.git.commit": record.git_commit,
        "mlflow.parentRunId": folder.beside(record.parent).mirror_state().run_id if record.parent else None,
        "mlflow.user": record.user,
        "raykiln.git_dirty": record.git_dirty,
        "raykiln.status": record.status,
        "raykiln.reason": None if record.active else record.reason,
        "raykiln.forked_from": record.forked_from and f"{record.forked_from.run} at step {record.forked_from.step}",
        DIR_TAG: str(folder.store),
        "raykiln.code_digest": record.code_digest,
        "raykiln.data_fingerprint": record.data_fingerprint,
    }
    tags |= input_tags(record, folder, job)
    tags |= {f"version.{name}": version for name, version in record.versions.items()}
    tags |= {f"plan.{name}": value for name, value in flatten(record.plan)}
    tags |= {f"raykiln.settled.{key}": value for key, value in settled.items()}
    # Numbers go into metrics. These are the words that say how to read them.
    tags |= {f"result.{name}": value for name, value in (record.result or {}).items() if isinstance(value, str | bool)}
    for attempt in record.attempts:
        if attempt.placement:
            tags[f"raykiln.attempt.{attempt.number}"] = f"from step {attempt.from_step} on {attempt.placement}"
        tags[f"raykiln.outcome.{attempt.number}"] = attempt.outcome
        tags[f"raykiln.new_code.{attempt.number}"] = ", ".join(attempt.new_code) or None
    return {valid_name(key): spell(value) for key, value in tags.items() if value is not None}


def new_results(result: Mapping[str, Any], latest: Mapping[str, float]) -> dict[str, float]:
    """The result's numbers, without those that are a metric's latest value, as `val_loss` is of `val/loss`."""
    logged = {
        (name, value) for metric, value in latest.items() for name in (metric.replace("/", "_"), metric.split("/")[-1])
    }
    numbers = {name: value for name, value in result.items() if type(value) in (int, float)}
    new = {f"result/{name}": value for name, value in numbers.items() if (valid_name(name), value) not in logged}
    baselines = result.get("baselines")
    for name, scores in baselines.items() if isinstance(baselines, Mapping) else ():
        new |= {f"baselines/{name}/{metric}": value for metric, value in scores.items() if type(value) in (int, float)}
    return new


def valid_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `pass@1` or `a//b`."""
    parts = re.sub(r"[^\w\-. :/]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join("_" if part in ("", ".") else re.sub(r"^\.\.", "__", part) for part in parts)[:_LONGEST_NAME]


def spell(value: Any) -> str:
    """A param or tag value, cut to the length that MLflow would cut it to."""
    return (str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]


def describe_run(record: Record, folder: RunFolder, settings: Mapping[str, str], *, copied: bool = False) -> str:
    """The commands that steer it, and the settings that the user chose. MLflow's params have the defaults too."""
    if (cluster := record.submission.cluster) and folder.store.name == record.id and not copied:
        run = shlex.join([record.id, "--cluster", cluster])
    else:
        run = shlex.quote(name_in_commands(folder, record, default_storage()))
    verbs = {"wait": "follow its progress", "logs": "read its log", "resume": "go on after a stop or a lost machine"}
    verbs |= {"compare": "rank its trials"} if record.sweep else {}
    commands = [f"{f'raykiln {verb} {run}':{len(run) + 18}}# {why}" for verb, why in verbs.items()]
    chosen = [f"{key}={value[:_LONGEST_SETTING]}" for key, value in settings.items() if _is_chosen(key, record)]
    return _code([*commands, "", *_rows(chosen[:_MOST_SETTINGS])])


def _is_chosen(key: str, record: Record) -> bool:
    if key in ("name", "experiment") or (record.parent and key.startswith("tune.")):
        return False
    return key in record.places or f"tune.space.{key}" in record.places


def _rows(words: list[str], width: int = 110) -> list[str]:
    rows: list[str] = []
    for word in words:
        if rows and len(rows[-1]) + len(word) < width:
            rows[-1] += f"  {word}"
        else:
            rows.append(word)
    return rows


def _code(lines: list[str]) -> str:
    """An indented block, which nothing in the user's text can end."""
    return "\n".join(f"    {' '.join(line.splitlines())}" for line in lines)


class Withheld:
    """A run's texts as others may see them: without the values of its job's variables.

    The driver masks the job's secrets. A run of an earlier release may have them among its variables.
    """

    def __init__(self, job: Mapping[str, Any]) -> None:
        env = job.get("env") or {}
        given = {name: str(value) for name, value in (env.get("vars") or {}).items()}
        values = [value for name, value in given.items() if len(value) >= _SHORTEST_VALUE or is_secret(name, value)]
        values += [os.environ.get(name, "") for name in secret_names(job)]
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

    def from_values(self, values: Mapping[str, str]) -> dict[str, str]:
        return {valid_name(name): spell(self.from_text(value)) for name, value in values.items()}

    def from_record(self, record: Record) -> Record:
        values = record.model_dump(mode="json")
        return Record.model_validate(values | {key: map_texts(values[key], self.from_log) for key in _FREE_TEXT})


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each of its texts changed."""
    if isinstance(value, dict):
        return {key: map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
