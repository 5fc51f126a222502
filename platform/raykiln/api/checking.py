"""Check one job, and report its plan."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from raykiln.checks.job import LoadedJob, located, preflight
from raykiln.checks.sweep import check_sweep, require_comparable
from raykiln.client.bundle import data_from_run, finding_stored_code, importing_own_code, what_travels
from raykiln.client.target import Target, given_address
from raykiln.cluster.environment import missing_secrets
from raykiln.driver.inputs import with_todays_inputs
from raykiln.errors import InputError
from raykiln.plugins.interface import Plan
from raykiln.runs.lookup import PathLike, cache_for, open_storage, require_writable
from raykiln.runs.references import awaited_runs
from raykiln.spec.job import Job
from raykiln.spec.placement import Placement, as_placed, requested
from raykiln.spec.threads import kept_busy


@dataclass(frozen=True)
class Report:
    """What `check` found."""

    job: Job
    plan: dict[str, Any]
    placement: Placement
    warnings: tuple[str, ...]
    travels: dict[str, list[str]]
    """The files that go to the cluster with the job, and those that are left out."""

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.job.kind,
            "name": self.job.name,
            "plan": self.plan,
            "placement": asdict(self.placement),
            "warnings": list(self.warnings),
            "travels": self.travels,
            "job": self.job.values(),
        }


def check_job(
    loaded: LoadedJob, deep: bool, address: str | None, storage: PathLike | None, *, in_pipeline: bool = False
) -> Report:
    checked, unset = loaded.job, missing_secrets(loaded.job)
    unread = data_from_run(loaded) is not None
    kind = replace(loaded.kind, check=lambda job, workers: Plan()) if unread else loaded.kind
    with located(loaded.places), finding_stored_code(loaded):
        sweep = check_sweep(kind, checked) if checked.tune else Plan()
        require_comparable(loaded.kind, checked)
        warnings = [str(problem) for problem in unset]
        awaited, so = awaited_runs(checked), ", so its data was not read" * deep
        warnings += [
            f"The job will wait for run {each.id} ({each.name}){so}." for each in awaited if deep or not in_pipeline
        ]
        if deep:
            loaded.refuse(unset)
            placement = Target.choose(address).place(checked)
            require_writable(cache := cache_for(open_storage(storage)))
            placed = as_placed(checked, placement)
            if awaited or unread:
                plan = kind.check(placed, placement.workers)
            else:
                with importing_own_code(loaded):
                    plan = preflight(loaded.kind, with_todays_inputs(placed, cache), placement.workers, cache).plan
        else:
            # A job for a cluster can be checked on a laptop, so what this machine lacks is only a warning.
            try:
                placement = requested(checked, [])[0] if given_address(address) else Target(None, None).place(checked)
            except InputError as error:
                placement = requested(checked, [])[0]
                warnings.append(f"It cannot run on this machine. {error}")
            plan = kind.check(checked, placement.workers)
        facts, placement = sweep.facts | plan.facts, kept_busy(placement, plan.tensor_elements)
        return Report(checked, facts, placement, (*sweep.warnings, *plan.warnings, *warnings), what_travels(loaded))
