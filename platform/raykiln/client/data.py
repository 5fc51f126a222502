"""Copy a job's data files to the cache, once for each content, as Ray's own upload stops at 100 MiB."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from raykiln.errors import InputError
from raykiln.runs.checkpoints import file_digest
from raykiln.runs.staged import AT_ONCE, BLOBS, Manifest
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store, file_chunks

_NETWORK_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "glusterfs")

Files = Mapping[str, Sequence[Path]]


def unshared(files: Files, storage: Store) -> Files:
    """Leave out the settings whose files are on a network file system, or on the one that holds the runs."""
    disks = psutil.disk_partitions(all=True)
    mounts = [each.mountpoint for each in disks if each.fstype.removeprefix("fuse.").startswith(_NETWORK_SYSTEMS)]
    shared = {_device(Path(each)) for each in mounts} | (set() if storage.remote else {_device(storage.root)})
    return {text: paths for text, paths in files.items() if not all(_device(path) in shared for path in paths)}


def _device(path: Path) -> int:
    return next(os.stat(each).st_dev for each in (path, *path.parents) if os.path.exists(each))


def stage(files: Files, cache: Store, notify: Callable[[str], None]) -> Manifest:
    firsts: dict[str, str] = {}
    links = {}
    for path in dict.fromkeys(os.path.normpath(path) for paths in files.values() for path in paths):
        if (first := firsts.setdefault(os.path.realpath(path), path)) != path:
            links[path] = first
    blobs, paths = cache / BLOBS, list(firsts.values())
    digests = dict(zip(paths, side_by_side(_digest, paths, AT_ONCE), strict=True))
    by_digest = {digest: path for path, digest in digests.items()}
    there = side_by_side(blobs.exists, by_digest, AT_ONCE)
    if new := [digest for digest, found in zip(by_digest, there, strict=True) if not found]:
        size = sum(os.path.getsize(by_digest[digest]) for digest in new) / (1 << 20)
        notify(f"Staging {len(new):,} of {len(paths):,} data files ({size:,.1f} MiB) to {blobs}.")
    side_by_side(lambda digest: _send(by_digest[digest], digest, blobs), new, AT_ONCE)
    return Manifest(str(cache), list(files), digests, links)


def _digest(path: str) -> str:
    try:
        return file_digest(Path(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Mend that, or leave it out.") from None


def _send(path: str, digest: str, blobs: Store) -> None:
    blobs.write_chunks(digest, _unchanged(path, digest), os.path.getsize(path))


def _unchanged(path: str, digest: str) -> Iterator[bytes]:
    sent = hashlib.sha256()
    for chunk in file_chunks(Path(path)):
        sent.update(chunk)
        yield chunk
    if sent.hexdigest() != digest:
        raise InputError(f"{path} changed while it was staged. Submit the job once the file is finished.")
