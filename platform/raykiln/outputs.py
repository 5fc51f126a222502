"""Write a file that the user named, without harm to one that is there."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from raykiln.errors import InputError


def require_new(path: Path, *, overwrite: bool) -> None:
    """Call it before slow work, so that the refusal comes first."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file's name.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists. Give another name, or add --overwrite to replace it.")


@contextlib.contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """A scratch path that becomes `path` when the block ends, together with any file that is written beside it."""
    require_new(path, overwrite=overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".raykiln-", dir=path.parent)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name a file in another folder.") from None
    with scratch as folder:
        yield Path(folder, path.name)
        moves = {each: path.with_name(each.name) for each in Path(folder).iterdir()}
        for target in moves.values():
            require_new(target, overwrite=overwrite)
        for source, target in moves.items():
            source.replace(target)
