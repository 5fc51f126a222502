"""`gc`: show what takes the space, and free what no run needs."""

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from raykiln.api.jobs import log_notice
from raykiln.api.removal import Remover
from raykiln.api.space_survey import Found, Item, survey
from raykiln.client.submission import Notify
from raykiln.errors import InputError, RaykilnError
from raykiln.runs.index import clear_notes
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.spec.values import seconds

DEFAULT_AGE = "7d"
CATEGORIES = ("runs", "checkpoints", "caches", "staged files", "logs", "mlflow", "remains")


@dataclass(frozen=True)
class Space:
    storage: str
    items: list[Item]
    """The largest first."""
    deleted: bool
    older_than: str | None
    max_bytes: int | None

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items)

    @property
    def free_bytes(self) -> int:
        return sum(item.bytes for item in self.items if item.free)

    def categories(self) -> dict[str, dict[str, int]]:
        """The `bytes` of each, of which `spare_bytes` could go at some age, and `free_bytes` go."""
        totals = {name: Counter({"bytes": 0, "spare_bytes": 0, "free_bytes": 0}) for name in CATEGORIES}
        for item in self.items:
            size = item.bytes
            totals[item.category].update(bytes=size, spare_bytes=0 if item.kept else size, free_bytes=size * item.free)
        return {name: dict(total) for name, total in totals.items()}

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"bytes": self.bytes, "free_bytes": self.free_bytes, "categories": self.categories()}


def gc(
    *,
    older_than: str | None = None,
    max_size: str | int | None = None,
    delete: bool = False,
    any_owner: bool = False,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> Space:
    """List the storage, its cache and this machine's. With `delete`, free what is marked as `free`.

    That is whatever is spare and was not used for `older_than`, such as "30d", and then the oldest of the rest until
    all fits in `max_size`, such as "200GB". With neither, the age is seven days.
    """
    older_than = DEFAULT_AGE if older_than is None and max_size is None else older_than
    before, most, store = _time_before(older_than), _bytes(max_size), open_storage(storage)
    found = _choose(survey(store, any_owner, notify), before, most)
    items = [each.item for each in found]
    if delete:
        with Remover(store, any_owner, without_mlflow=False, notify=notify) as remover:
            remover.finish_earlier(store)
        items = [_deleted(each, remover.undeleted, notify) if each.item.free else each.item for each in found]
        with contextlib.suppress(OSError):  # They are empty files.
            clear_notes(store)
    return Space(str(store), sorted(items, key=lambda item: -item.bytes), delete, older_than, most)


def _time_before(age: str | None) -> float:
    if age is None:
        return -math.inf
    try:
        return math.inf if re.fullmatch(r"0+[smhd]?", str(age)) else time.time() - seconds(str(age))
    except ValueError:
        raise InputError(f"--older-than is {age!r}. Give a time such as 12h or 30d, or 0 for any age.") from None


def _bytes(size: str | int | None) -> int | None:
    # A bare number is more likely meant as gigabytes, and would free everything.
    if size is None or re.fullmatch(r"0|\d+(\.\d+)? ?([KMGTP]i?)?B", str(size), re.IGNORECASE) or type(size) is int:
        with contextlib.suppress(ValidationError):
            return None if size is None else int(TypeAdapter(ByteSize).validate_python(size))
    raise InputError(f"--max-size is {size!r}. Give a size with its unit, such as 500MB, 200GB or 1.5TiB.")


def _choose(found: list[Found], before: float, most: int | None) -> list[Found]:
    left, chosen = sum(each.item.bytes for each in found), []
    for each in sorted(found, key=lambda each: (each.item.category != "remains", each.item.used_at)):
        item = each.item
        due = item.category == "remains" or item.used_at < before or (most is not None and left > most)
        left -= item.bytes * (free := due and not item.kept)
        chosen.append(replace(each, item=replace(item, free=free)))
    return chosen


def _deleted(found: Found, undeleted: Mapping[str, str], notify: Notify) -> Item:
    assert found.delete
    if cause := undeleted.get(found.item.path):
        return replace(found.item, free=False, kept=cause, failed=True)
    try:
        return found.item if found.delete() else replace(found.item, free=False, kept="it is in use")
    except (RaykilnError, OSError) as error:
        notify(f"warning: {found.item.path} stays. {error}")
        return replace(found.item, free=False, kept=str(error), failed=isinstance(error, OSError))
