"""The description at the top of a run's page in MLflow."""

import shlex
from collections.abc import Mapping

from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import default_storage, name_in_commands
from raykiln.runs.record import Record

_MOST_SETTINGS, _LONGEST_VALUE = 30, 100


def describe_run(record: Record, folder: RunFolder, settings: Mapping[str, str], *, copied: bool = False) -> str:
    """The commands that steer it, and the settings that the user chose. MLflow's params have the defaults too."""
    if (cluster := record.submission.cluster) and folder.store.name == record.id and not copied:
        run = shlex.join([record.id, "--cluster", cluster])
    else:
        run = shlex.quote(name_in_commands(folder, record, default_storage()))
    verbs = {"wait": "follow its progress", "logs": "read its log", "resume": "go on after a stop or a lost machine"}
    verbs |= {"compare": "rank its trials"} if record.sweep else {}
    commands = [f"{f'raykiln {verb} {run}':{len(run) + 18}}# {why}" for verb, why in verbs.items()]
    chosen = [f"{key}={value[:_LONGEST_VALUE]}" for key, value in settings.items() if _is_chosen(key, record)]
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
