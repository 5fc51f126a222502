"""What a run's page in MLflow shows: its params, its tags and its results."""

import contextlib
import json
import pkgutil
import re
from collections.abc import Collection, Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.spec.job import flatten
from raykiln.spec.secrets import shareable
from raykiln.spec.values import noting_unused_keys

DIR_TAG = "raykiln.dir"
_LONGEST_NAME, _LONGEST_VALUE = 250, 5000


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
    return {f"result/{name}": value for name, value in numbers.items() if (valid_name(name), value) not in logged}


def valid_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `pass@1` or `a//b`."""
    parts = re.sub(r"[^\w\-. :/]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join("_" if part in ("", ".") else re.sub(r"^\.\.", "__", part) for part in parts)[:_LONGEST_NAME]


def spell(value: Any) -> str:
    """A param or tag value, cut to the length that MLflow would cut it to."""
    return (str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]
