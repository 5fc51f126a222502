"""A kind under test, and the runs of its examples."""

import functools
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykiln import api
from raykiln.api.following import follow
from raykiln.api.jobs import log_notice
from raykiln.api.verification import short_version
from raykiln.client.submission import submit_new
from raykiln.client.target import Target
from raykiln.plugins.interface import Kind, find_kind
from raykiln.runs.fault_injection import Fault
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.testing.simulated_gpu.process import SimulatedGpu


class NotApplicable(Exception):
    """The kind lacks what a check is about, such as a model."""


class Subject:
    """A kind under test, with the runs that its checks share. `folder` is an empty one that takes them.

    Subjects that are given one `gpu` share its process, which takes some seconds to start.
    """

    def __init__(
        self, kind: Kind | str, folder: PathLike, manual: PathLike | None = None, gpu: SimulatedGpu | None = None
    ) -> None:
        self.kind = find_kind(kind if isinstance(kind, str) else kind.name)[0]
        self.folder, self.manual, self.gpu = Path(folder), manual, gpu
        self.template = self.folder / "job.yaml"
        self.template.write_text(self.kind.template, encoding="utf-8")
        self.examples: Mapping[str, Mapping[str, Any]] = (
            pkgutil.resolve_name(self.kind.examples)(self.folder) if self.kind.examples else {"template": {}}
        )

    @functools.cached_property
    def runs(self) -> dict[str, api.Run]:
        """Each example's short version, unbroken."""
        return {name: self.run(name) for name in self.examples}

    @functools.cached_property
    def exports(self) -> dict[str, Path]:
        return {name: api.export(run, self.folder / run.id) for name, run in self.runs.items()}

    def run(self, example: str, changes: Mapping[str, Any] | None = None, fault: Fault | None = None) -> api.Run:
        return run_short_version(self.template, {**self.examples[example], **(changes or {})}, example, fault)


def run_short_version(template: Path, overrides: Mapping[str, Any], name: str, fault: Fault | None) -> api.Run:
    """In this process, and into the folder `runs` beside the template."""
    loaded = short_version(template, overrides, name)
    target, storage = Target.choose(None, local=True), open_storage(template.with_name("runs"))
    folder = submit_new(loaded, target, storage, keep_services=False, notify=log_notice, fault=fault)
    return follow(api.Run(folder), log_notice, None, local=True)
