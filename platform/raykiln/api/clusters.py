"""Saved clusters."""

import os
from dataclasses import replace

from raykiln.cluster.dashboard_address import require_well_formed
from raykiln.cluster.profiles import Profile, find_profile, profile_variables, read_profiles, write_profile
from raykiln.errors import InputError
from raykiln.storage.store import open_store
from raykiln.tracking.links import without_password

_before: dict[str, str | None] = {}


def use_cluster(name: str | None) -> None:
    """Take the address, storage and tracking of this process's later calls from a profile. None undoes that."""
    variables = profile_variables(name) if name else {}
    _set(_before)
    _before.clear()
    _before.update({variable: os.environ.get(variable) for variable in variables})
    _set(variables)


def _set(variables: dict[str, str | None]) -> None:
    for variable, value in variables.items():
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value


def add_cluster(name: str, **settings: str | None) -> dict[str, str]:
    """Save a profile, or change the given keys of one. An empty text removes a key."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if value and key in ("storage", "cache", "token_file"):
            given[key] = str(open_store(value))
        elif value:
            require_well_formed(value, key)
    if given.get("token_file") and not os.path.isfile(given["token_file"]):
        raise InputError("--token-file names no file. Put the cluster's token in one, and give its path.")
    profile = replace(read_profiles().get(name, Profile()), **given)
    if not profile.values():
        raise InputError("A cluster needs at least one of --address, --storage and --tracking-uri.")
    write_profile(name, profile)
    return list_clusters()[name]


def remove_cluster(name: str) -> None:
    find_profile(name)
    write_profile(name, None)


def list_clusters() -> dict[str, dict[str, str]]:
    """Each profile's settings, without passwords."""
    return {
        name: {key: without_password(value) for key, value in profile.values().items()}
        for name, profile in read_profiles().items()
    }
