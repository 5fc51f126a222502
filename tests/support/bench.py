"""Train many small cases with the real loop, on real processes and without Ray."""

from dataclasses import dataclass

from raykiln.checks.job import load_job
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import read_metrics
from raykiln.storage.store import Store
from support.distributed import on_processes, train_all
from support.pretraining import plain_loop, silent_task, tiny_job


@dataclass
class Bench:
    text: object
    root: Store

    def __post_init__(self):
        self.corpus = prepare_corpus(self.job().data, self.root / "cache")
        self.reference = plain_loop(self.job(), self.corpus)
        self.errors = {}

    def job(self, changes=None):
        return load_job(tiny_job(self.text), changes or {}).job

    def folder(self, name):
        return RunFolder(self.root / name)

    def train(self, size, cases, device_type="cpu", task=silent_task):
        """`cases` maps a name to changes to the job, and a checkpoint to start from."""
        arguments = [
            (self.job(changes), self.folder(name), self.corpus, start) for name, (changes, start) in cases.items()
        ]
        self.errors |= dict(
            zip(cases, on_processes(size, train_all, task, arguments, device_type=device_type)[0], strict=True)
        )

    def values(self, name, metric="train/loss"):
        assert self.errors[name] is None
        return [value for _, value in read_metrics(self.folder(name).metrics)[metric]]

    def checkpoint(self, name, step):
        return next(each for each in self.folder(name).checkpoints.committed() if each.step == step)
