"""The names under which fields are logged."""

import re
from collections.abc import Sequence


def safe_names(names: Sequence[str]) -> list[str]:
    """Field names as MLflow and file systems take them, and still distinct."""
    safe = [re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80] or "field" for name in names]
    return [f"{name}_{index + 1}" if safe.count(name) > 1 else name for index, name in enumerate(safe)]
