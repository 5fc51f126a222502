"""The Python face of Raykiln. Each command of the command line is a call here."""

from raykiln.api.catalogue import init, list_kinds, schema
from raykiln.api.clusters import add_cluster, down, list_clusters, remove_cluster, ui, up, use_cluster
from raykiln.api.comparison import Comparison, compare
from raykiln.api.emitting import emit
from raykiln.api.health import Finding, doctor
from raykiln.api.jobs import Report, check, resume, run, submit, tune
from raykiln.api.models import export, load_model
from raykiln.api.registry import register
from raykiln.api.runs import Run, RunFailed, list_runs, open_run
from raykiln.api.verification import Verification, verify

__all__ = [
    "Comparison",
    "Finding",
    "Report",
    "Run",
    "RunFailed",
    "Verification",
    "add_cluster",
    "check",
    "compare",
    "doctor",
    "down",
    "emit",
    "export",
    "init",
    "list_clusters",
    "list_kinds",
    "list_runs",
    "load_model",
    "open_run",
    "register",
    "remove_cluster",
    "resume",
    "run",
    "schema",
    "submit",
    "tune",
    "ui",
    "up",
    "use_cluster",
    "verify",
]
