"""Saved clusters, in RAYKILN_HOME/config.toml. A profile stands for the variables that it sets."""

import os
import re
import tomllib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import webencodings

from raykiln.errors import InputError, suggest
from raykiln.storage.home import CONFIG_FILE, home
from raykiln.storage.store import Store
from raykiln.terminal import CLUSTER_VARIABLE

NODES_TRACKING_VARIABLE = "RAYKILN_NODES_TRACKING_URI"
NODES_S3_VARIABLE = "RAYKILN_NODES_S3_ENDPOINT"

_OVERRULED = {"address": "RAY_API_SERVER_ADDRESS", "token_file": "RAY_AUTH_TOKEN", "s3_endpoint": "AWS_ENDPOINT_URL_S3"}
"""Variables that would win over the one that a key sets."""


def _sets(variable: str) -> Any:
    return field(default=None, metadata={"variable": variable})


@dataclass(frozen=True)
class Profile:
    address: str | None = _sets("RAY_ADDRESS")
    storage: str | None = _sets("RAYKILN_STORAGE")
    tracking_uri: str | None = _sets("MLFLOW_TRACKING_URI")
    token_file: str | None = _sets("RAY_AUTH_TOKEN_PATH")
    s3_endpoint: str | None = _sets("AWS_ENDPOINT_URL")
    cache: str | None = _sets("RAYKILN_CACHE")
    nodes_tracking_uri: str | None = _sets(NODES_TRACKING_VARIABLE)
    nodes_s3_endpoint: str | None = _sets(NODES_S3_VARIABLE)

    def values(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value}


def config_path() -> Path:
    return home() / CONFIG_FILE


def read_profiles() -> dict[str, Profile]:
    path, keys = config_path(), [each.name for each in fields(Profile)]
    try:
        config = tomllib.loads(_text())
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from None
    tables = config.pop("clusters", {})
    if config or not (isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        raise InputError(f"{path} takes only tables named [clusters.NAME]. Correct {next(iter(config), 'clusters')}.")
    for name, table in tables.items():
        for key, value in table.items():
            if key not in keys:
                raise InputError(f"{path} clusters.{name}.{key}: unknown key. {suggest(key, keys)}")
            if not isinstance(value, str) or "\0" in value:
                raise InputError(f"{path} clusters.{name}.{key}: expected text. Put it in quotes.")
    return {name: Profile(**table) for name, table in tables.items()}


def find_profile(name: str) -> Profile:
    if name not in (profiles := read_profiles()):
        advice = suggest(name, profiles) if profiles else "Save one with `raykiln cluster add NAME --address URL`."
        raise InputError(f"There is no cluster {name!r} in {config_path()}. {advice}")
    return profiles[name]


def profile_variables(name: str) -> dict[str, str | None]:
    """What to set, and with None what to unset."""
    profile = find_profile(name)
    variables: dict[str, str | None] = {CLUSTER_VARIABLE: name}
    for each in fields(Profile):
        if value := getattr(profile, each.name):
            if each.name in ("storage", "cache", "token_file") and "://" not in value:
                value = str(home() / os.path.expanduser(value))
            if each.name == "token_file" and not os.path.isfile(value):
                raise InputError(
                    f"{config_path()} clusters.{name}.token_file: {value} is no file. Put the token there."
                )
            variables[each.metadata["variable"]] = value
            variables |= {_OVERRULED[each.name]: None} if each.name in _OVERRULED else {}
    return variables


def write_profile(name: str, profile: Profile | None) -> None:
    """None removes it. The file's comments and its other tables stay as they are."""
    import tomlkit

    if profile and not re.fullmatch(r"\w[\w.-]{0,62}", name, re.ASCII):
        raise InputError(f"{name!r} cannot name a cluster. Use letters, digits and _ . -")
    read_profiles()
    document: Any = tomlkit.parse(_text())
    tables = document.setdefault("clusters", tomlkit.table(is_super_table=True))
    if profile is None:
        del tables[name]
    else:
        table, values = tables.setdefault(name, tomlkit.table()), profile.values()
        for key in set(table) - set(values):
            del table[key]
        table.update({key: value for key, value in values.items() if table.get(key) != value})
    target = config_path().resolve()
    with Store(target.parent).writing(target.name) as path:
        path.touch(mode=0o600)  # A tracking URI may hold a password.
        path.write_text(tomlkit.dumps(document), encoding="utf-8", newline="")


def _text() -> str:
    try:
        return webencodings.decode(config_path().read_bytes(), "utf-8", "strict")[0]
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise InputError(f"{config_path()} is not UTF-8 text. Save it as that.") from None
