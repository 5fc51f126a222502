"""Give a finished run its report. Whatever goes wrong with that, the run has succeeded."""

import logging
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from raykiln.checks.objective import objectives_of
from raykiln.checks.sweep import spell
from raykiln.driver.record_writer import RecordWriter
from raykiln.plugins.interface import Kind
from raykiln.reports.page import write_page
from raykiln.reports.parts import Report, Table
from raykiln.spec.job import Job

logger = logging.getLogger("raykiln.driver")


def write_report(kind: Kind, job: Job, writer: RecordWriter, result: Mapping[str, Any]) -> None:
    def write(report: Report) -> None:
        shown = {name: value for name, value in result.items() if not (job.tune and name == "ranking")}
        modes = {metric: each.mode for metric, each in objectives_of(kind, job).items()}
        write_page(writer.folder, writer.record, shown, report, modes, writer.mask)

    def own() -> Report:
        if job.tune:
            return _of_sweep(result)
        report: Report = pkgutil.resolve_name(kind.report)(writer.folder, result) if kind.report else Report()
        # A user who never opens the page still learns of them.
        if new := [each for each in map(writer.mask, report.warnings) if each not in writer.record.warnings]:
            writer.set(result_warnings=new)
        return report

    def works(step: Callable[[], None], otherwise: str) -> bool:
        try:
            step()
        except Exception as error:
            warning = writer.mask(f"The report {otherwise}: {type(error).__name__}: {error}")
            logger.warning("%s", warning, exc_info=error)
            writer.change(lambda record: record.but(warnings=[*record.warnings, warning]))
            return False
        return True

    if not works(lambda: write(own()), "lacks its kind's own parts"):
        works(lambda: write(Report()), "could not be written")


def _of_sweep(result: Mapping[str, Any]) -> Report:
    metric, ranking = result["objective"]["metric"], result["ranking"]
    rows = [
        {key: spell(value) for key, value in each["settings"].items()}
        | {metric: each["mean"]}
        | ({"spread over seeds": each["spread"]} if each["spread"] is not None else {})
        | {"outcome": each["outcome"], "runs": " ".join(each["runs"])}
        for each in ranking
    ]
    return Report(
        f"Of {len(ranking)} settings, run {result['best']} has the best by {metric}. Each trial has its own report.",
        [Table("Ranking", rows)],
        assumptions=[f"The winner was chosen by {metric}, so that figure flatters it. Score it on data of its own."],
    )
