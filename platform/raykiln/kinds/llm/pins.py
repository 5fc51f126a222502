"""The settings of a job that name something on the hub."""

import functools

from raykiln.kinds.llm.data.hub import HubRepo, RepoType
from raykiln.kinds.llm.origin import is_hub_id
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.runs.pins import LookUps


def hub_pins(job: PretrainJob) -> LookUps:
    ids: dict[str, tuple[str, RepoType]] = {}
    if job.model.init_from and is_hub_id(job.model.init_from):
        ids["model.init_from"] = job.model.init_from, "model"
    if job.data.has_hub_tokenizer:
        ids["data.tokenizer"] = job.data.tokenizer, "model"
    for name, source in job.data.sources().items():
        if source.dataset:
            ids[f"data.mix.{name}.dataset" if name else "data.dataset"] = source.dataset, "dataset"
    return {key: functools.partial(_at_its_commit, *named, key) for key, named in ids.items()}


def _at_its_commit(text: str, type: RepoType, key: str) -> str:
    return str(HubRepo.at(text, type, key))
