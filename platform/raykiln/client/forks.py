"""Start a new run from another's checkpoint."""

from dataclasses import dataclass

from raykiln.checks.job import LoadedJob, submitted_job
from raykiln.checks.resuming import INPUTS_FILE, changed_keys, unforkable_keys
from raykiln.errors import InputError, Problem
from raykiln.plugins.interface import is_under
from raykiln.runs.checkpoints import BEST, FINISHED, Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Origin, Record


@dataclass(frozen=True)
class Fork:
    source: RunFolder
    checkpoint: Checkpoint

    @classmethod
    def of(cls, source: RunFolder, step: int | None, loaded: LoadedJob) -> "Fork":
        """Refuse a job that cannot go on from that checkpoint, which by default is the newest."""
        job, record = loaded.job, source.record()
        if job.tune or record.kind != job.kind:
            found = "this job is a sweep" if job.tune else f"run {record.id} is {record.kind}, and this job {job.kind}"
            raise InputError(f"--from starts one run from another of its kind, but {found}. Leave it out.")
        checkpoint, before = _checkpoint(source, record, step), submitted_job(source)
        advice = "A run that starts from its checkpoint must keep that. Restore it, or leave out --from."
        problems = [
            Problem(f"is {new}, and {old} in run {record.id}. {advice}", key)
            for key, (old, new) in unforkable_keys(before, job).items()
        ]
        loaded.refuse(problems)
        scores_again = any(is_under(key, *job.SCORING) for key in changed_keys(before, job, ()))
        if (last := job.total_steps()) is not None and last < checkpoint.step + (not scores_again):
            raise InputError(
                f"The job ends at step {last}, and run {record.id}'s checkpoint is at step {checkpoint.step}. "
                "Steps go on counting from there, so make the job longer."
            )
        return cls(source, checkpoint)

    def copy_into(self, folder: RunFolder, record: Record) -> Record:
        """The new run gets its own copy, as attempt 0, and so needs the old one no longer."""
        checkpoint, origin = self.checkpoint, self.source.record()
        folder.checkpoints.folder(checkpoint.step, 0).copy_from(checkpoint.store, checkpoint.files, link=True)
        # It may score in another way, so it chooses its best among its own steps.
        state = {key: value for key, value in checkpoint.state.items() if key not in (BEST, FINISHED)}
        folder.checkpoints.commit(checkpoint.step, 0, checkpoint.files, state, keep=1)
        if self.source.control.exists(INPUTS_FILE):
            folder.control.copy_from(self.source.control, [INPUTS_FILE])
        for key, value in self.source.settled().items():
            folder.settle(key, value)
        forked_from = Origin(run=origin.id, step=checkpoint.step, dir=str(self.source.store))
        return record.but(forked_from=forked_from, data_fingerprint=origin.data_fingerprint)


def _checkpoint(source: RunFolder, record: Record, step: int | None) -> Checkpoint:
    kept = list(source.checkpoints.committed())
    for checkpoint in (each for each in kept if step in (None, each.step)):
        # Checksums would bring a bucket's files to this machine. The driver checks them.
        if not (checkpoint.plainly_damaged() if source.store.remote else checkpoint.damaged_files()):
            return checkpoint
    if others := sorted({each.step for each in kept} - {step}) if step is not None else []:
        advice = f"Give --from-step one of {', '.join(map(str, others))}."
        raise InputError(f"Run {record.id} has no whole checkpoint of step {step}. {advice}")
    raise InputError(f"Run {record.id} has no whole checkpoint. If it is going, wait for one, or stop it to get one.")
