"""The quick check and the preflight of a kind whose `data` is `PredictiveData` or `TableFiles`."""

from typing import Any

from raykiln.data.settings import PredictiveData, SplitFiles
from raykiln.plugins.interface import Plan, Prepared, is_under
from raykiln.storage.store import Store

PREPARE_TABLES = "raykiln.plugins.tables:prepare_tables"


def check_tables(job: Any, workers: int) -> Plan:
    from raykiln.data.checking import check_headers

    return Plan(check_headers(job.data))


def prepare_tables(job: Any, workers: int, cache: Store, reserve: float = 0) -> Prepared:
    """Makes `attempt.data` the `Splits` of `PredictiveData`, or the data frame of `TableFiles`."""
    from raykiln.data.splits import load_files, load_splits

    if not isinstance(job.data, PredictiveData):
        frame = load_files(job.data)
        return Prepared(Plan({"rows": len(frame), "columns": frame.shape[1]}), data=frame)
    splits = load_splits(job.data, reserve)
    preprocessor = splits.preprocessor
    parts = {name: getattr(splits, name) for name in ("train", "val", "test", "reserved")}
    facts = {f"{name}_rows": len(split) for name, split in parts.items() if split}
    facts |= {"inputs": len(preprocessor.inputs), "features": len(preprocessor.features)}
    if preprocessor.classes:
        facts["classes"] = len(preprocessor.classes)
    return Prepared(Plan(facts, splits.warnings), data=splits)


def tables_redefine(job: Any, key: str, metric: str) -> str | None:
    """For `Kind.redefines`: runs that were scored on other rows, or on another target, are not ranked together."""
    if not isinstance(job.data, SplitFiles):
        return "the rows that are scored" if is_under(key, "data.files") else None
    if is_under(key, "data.target"):
        return "the column that is predicted"
    if metric.startswith("test"):
        scored = ["data.test"]
    else:
        scored = ["data.val"] if job.data.val else ["data.val", "data.train", "data.val_fraction", "data.group"]
    return "the rows that are scored" if is_under(key, *scored, "data.sheet") else None
