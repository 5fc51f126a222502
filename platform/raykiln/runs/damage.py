"""Find what is damaged in a run's folder, as far as that shows without reading its journal and checkpoints."""

import contextlib
import zipfile
from collections.abc import Callable
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import CODE_FILE, MIRROR_FILE, STOP_FILE, MirrorState, RunFolder, StopRequest
from raykiln.runs.journal import Progress
from raykiln.runs.lease import Lease

_SHAPES: dict[str, Callable[..., Any]] = {
    MIRROR_FILE: MirrorState,
    STOP_FILE: StopRequest,
    "control/leases/": Lease,
    "control/progress/": Progress,
}


def damaged_files(folder: RunFolder) -> list[str]:
    """Their paths in the folder. One that cannot be read counts too."""
    try:
        names = [*folder.store.names(), *(f"control/{name}" for name in folder.control.files())]
    except OSError:
        return ["control"]
    return [name for name in names if not _is_whole(folder, name)]


def _is_whole(folder: RunFolder, name: str) -> bool:
    shape = next((shape for start, shape in _SHAPES.items() if name.startswith(start)), None)
    with contextlib.suppress(InputError, OSError):
        if name == f"control/{CODE_FILE}" and not folder.store.remote:
            return zipfile.is_zipfile(folder.store.path(name))
        if name.endswith(".json"):
            folder.store.read_as(name, lambda values: shape and shape(**values))
        return True
    return False
