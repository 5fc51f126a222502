"""Where a run's trained model is, whatever its kind."""

from raykiln.errors import InputError
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.store import Store


def model_folder(run: RunFolder) -> Store:
    return run.artifacts / "model"


def require_checkpoint(run: RunFolder) -> Checkpoint:
    """The newest one, which stands in for the model of a run that has not finished."""
    if checkpoint := run.checkpoints.newest_whole():
        return checkpoint
    raise InputError(f"Run {run.record().id} has no checkpoint yet. Wait for one, or stop the run to get one.")
