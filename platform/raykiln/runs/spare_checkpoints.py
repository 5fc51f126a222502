"""Which of a run's checkpoints neither its model nor a resume reads."""

from dataclasses import dataclass

from raykiln.runs.checkpoints import Checkpoint, Checkpoints


@dataclass(frozen=True)
class Spare:
    names: list[str]
    needed: list[Checkpoint]
    """The newest, from which a resume or a fork goes on, and the best, which is the model."""

    @classmethod
    def of(cls, checkpoints: Checkpoints) -> "Spare":
        """None is spare if a needed one is missing or plainly damaged, as the run then falls back on older ones."""
        committed = {each.store.name: each for each in checkpoints.committed()}
        newest = next(iter(committed.values()), None)
        if newest is None or newest.step < (checkpoints.last_step() or 0) or checkpoints.store.is_link():
            return cls([], [])
        names = {newest.store.name, checkpoints.best_name(newest.state) or newest.store.name}
        if any(name not in committed or committed[name].plainly_damaged() for name in names):
            return cls([], [])
        older = [name for name in checkpoints.names() if name < newest.store.name and name not in names]
        return cls(older, [committed[name] for name in names])
