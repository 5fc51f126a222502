"""One node's share of an attempt: its copy of the job's folder, the script's folders, and its ranks."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from raykiln.kinds.script import command, environment
from raykiln.kinds.script.environment import Seat
from raykiln.kinds.script.rank import News, Rank
from raykiln.kinds.script.rendezvous import Rendezvous
from raykiln.kinds.script.settings import ScriptJob
from raykiln.kinds.script.watched_folder import Changes, WatchedFolder
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint, file_digest
from raykiln.runs.folder import CODE_FILE
from raykiln.runs.stored_code import folder_in, unzip
from raykiln.script_log import FILE_VARIABLE
from raykiln.storage.home import home
from raykiln.storage.store import Store, file_chunks, naming_refusals
from raykiln.tracking import script_variables
from raykiln.tracking.follower import TRACKING_URI_VARIABLE

FILES = "files"
"""Where in a checkpoint the script's files are, so that none can clash with the manifest."""
LIVE = "checkpoint-folder"
"""The script's own folder, in a run's folder on a disk. It is removed once a checkpoint holds all of it."""
LEFT_BEHIND = "working-folder"
"""What the script wrote beside its code, in the run's folder."""
_AT_ONCE = 8


class Node:
    """On a disk, all nodes use folders in the run's own. With a bucket each has its own, at the same path."""

    def __init__(self, attempt: Attempt[ScriptJob], seat: Seat) -> None:
        self._attempt, self._seat, self._run = attempt, seat, attempt.folder
        self._scratch = Path(tempfile.mkdtemp(prefix="raykiln-script-")).resolve()
        self._ranks: list[Rank] = []
        self._rendezvous: Rendezvous | None = None
        self._temporary = [self._scratch]
        if self._run.store.remote:
            # The path is the same in every attempt, as trainers write it into their checkpoints.
            own = home() / "cache/scripts" / hashlib.sha256(str(self._run.store).encode()).hexdigest()[:16]
            self._checkpoint_dir, self._output_dir = own / "checkpoints", own / "outputs"
            self._temporary.append(own)
        else:
            self._checkpoint_dir, self._output_dir = self._run.store.path(LIVE), self._run.outputs.root

    def prepare(self) -> tuple[str, int] | None:
        """Returns the rendezvous, if it is here. No node goes on to `restore`, or to `start`, before all can."""
        self._attempt.require_shared_storage()
        for path in self._temporary[1:]:
            shutil.rmtree(path, ignore_errors=True)
        self._is_left = self._checkpoint_dir.exists() and not self._run.store.remote
        self._unpack(self._scratch / "job")
        if self._seat.index:
            return None
        self._rendezvous = Rendezvous(self._seat.address, self._attempt.placement.workers)
        return self._seat.address, self._rendezvous.port

    def restore(self) -> bool:
        """Whether the checkpoint folder holds the attempt's checkpoint, and not what a killed attempt left."""
        if self._run.store.remote or not (self._seat.index or self._is_left):
            _restore(self._attempt.checkpoint, self._checkpoint_dir)
        if self._run.store.remote:
            Store(self._output_dir).copy_from(self._run.outputs)
        self._output_dir.mkdir(parents=True, exist_ok=True)
        return not self._is_left

    def start(self, master: tuple[str, int]) -> None:
        attempt, seat, job = self._attempt, self._seat, self._attempt.job
        # Each node watches a shared folder too, as NFS may show another node's files only after a minute.
        self._checkpoints = WatchedFolder(self._checkpoint_dir, is_saved=not self._is_left)
        self._outputs, self._working = WatchedFolder(self._output_dir), WatchedFolder(self._scratch / "job")
        folders = {"checkpoint_dir": str(self._checkpoint_dir), "output_dir": str(self._output_dir)}
        counts = {"nodes": len(seat.workers_by_node), "workers_per_node": len(seat.ranks)}
        program, *arguments = command.fill(job.words, job.placeholder_values() | folders | counts)
        words = [environment.python() if program in ("python", "python3") else program, *arguments]
        (modules := self._scratch / "modules").mkdir()
        shared = environment.inherited(attempt, seat, modules)
        if script_variables.TRACKING_URI not in job.env.vars:
            server = None if attempt.local else os.environ.get(TRACKING_URI_VARIABLE)
            shared = script_variables.leading_to_the_run(shared, modules, server=server)
        shared |= {f"RAYKILN_{name.upper()}": path for name, path in folders.items()}
        shared |= {"RAYKILN_RUN_ID": self._run.store.name, "RAYKILN_SEED": str(job.seed)}
        for rank in seat.ranks:
            variables = shared | environment.torchrun_variables(attempt, seat, rank, master)
            variables[FILE_VARIABLE] = str(self._scratch / f"rank-{rank}.jsonl")
            self._ranks.append(Rank(rank, words, variables, self._working.path, self._temporary, attempt.local))
        for each in self._ranks:
            each.require_started()

    def name_mlflow_run(self, run_id: str, experiment_id: str) -> None:
        script_variables.name_run(self._scratch / "modules", run_id, experiment_id)

    def news(self) -> list[News]:
        return [rank.news() for rank in self._ranks]

    def end_within(self, seconds: float) -> None:
        for rank in self._ranks:
            rank.end_within(seconds)

    def look(self) -> tuple[bool, float | None]:
        """Whether the checkpoint folder has something to save, and how long it has been quiet."""
        quiet = self._checkpoints.quiet_seconds({path for rank in self._ranks for path in rank.files_being_written()})
        return self._checkpoints.has_unsaved_state(), quiet

    def take_changes(self, afresh: bool) -> Changes:
        return self._checkpoints.take(afresh=afresh)

    def save(self, names_by_node: list[list[str]], checkpoint: Store) -> dict[str, str] | None:
        """The digests of the files, or None if the script changed the folder while they were read.

        An upload may take longer than the script leaves its files alone, so it is made from a copy.
        """
        names, source = names_by_node[self._seat.index], Store(self._checkpoint_dir)
        with tempfile.TemporaryDirectory(dir=self._temporary[-1]) as scratch:
            copy = Store(Path(scratch)) if checkpoint.remote else checkpoint / FILES
            try:
                copy.copy_from(source, names)
            except FileNotFoundError:
                return None
            if not self._checkpoints.is_as_taken():
                return None
            if checkpoint.remote:
                _copy_all(copy, checkpoint / FILES, names)
            return {name: file_digest(copy.path(name)) for name in names}

    def mark_saved(self) -> None:
        self._checkpoints.mark_saved()

    def save_outputs(self, seat: int) -> None:
        """Only that node does, so that the caller can let the first node have the last word."""
        if self._run.store.remote and seat == self._seat.index:
            changes = self._outputs.take(afresh=True)
            for name in changes.removed:
                self._run.outputs.remove(name)
            for name in changes.written:
                # A link is stored as its file. One that the script has removed since is left for the next time.
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    if (path := self._output_dir / name).is_file():
                        self._run.outputs.write_chunks(name, file_chunks(path), path.stat().st_size)
            self._outputs.mark_saved()

    def save_left_behind(self) -> list[str]:
        """A model that a script saved beside its code would otherwise be lost with this node's copy."""
        written = self._working.take(afresh=True).files()
        names = [name for name in written if not any(each.startswith((".", "__pycache__")) for each in name.split("/"))]
        (self._run.store / LEFT_BEHIND).copy_from(Store(self._working.path), names, link=True)
        return names

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        for rank in self._ranks:
            rank.release()
        if self._rendezvous:
            self._rendezvous.close()
        for path in self._temporary:
            shutil.rmtree(path, ignore_errors=True)

    def _unpack(self, root: Path) -> None:
        root.mkdir()
        stored = self._run.control.read(CODE_FILE) if self._run.control.exists(CODE_FILE) else None
        with naming_refusals(root):
            for name, content in folder_in(unzip(stored)).items():
                (path := root / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                if content.startswith((b"#!", b"\x7fELF")):
                    path.chmod(0o700)
        for name, target in sorted(self._attempt.job.data_inside().items()):
            if not (path := root / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(target)


def _restore(checkpoint: Checkpoint | None, folder: Path) -> None:
    """The folder appears whole or not at all. Its files get their times back, as scripts pick the newest by that."""
    partial = folder.with_name(f".{folder.name}.{os.uname().nodename}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    if checkpoint:
        times = checkpoint.state["modified_ns"]
        _copy_all(checkpoint.store / FILES, Store(partial), times)
        for name, at in times.items():
            os.utime(partial / name, ns=(at, at))
        for name in checkpoint.state["folders"]:
            (partial / name).mkdir(parents=True, exist_ok=True)
        for name, target in checkpoint.state["links"].items():
            (partial / name).symlink_to(target)
    try:
        partial.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        shutil.rmtree(partial)  # The nodes share a home, and another was first.


def _copy_all(source: Store, target: Store, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda name: target.copy_from(source, [name]), names))
