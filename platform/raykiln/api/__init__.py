"""The Python face of Raykiln. Each command of the command line is a call here."""

# The public names are listed once, in `raykiln.__all__`.
# mypy: implicit-reexport
# ruff: noqa: F401

from raykiln.api.checking import Report
from raykiln.api.clusters import add_cluster, down, list_clusters, remove_cluster, ui, up, use_cluster
from raykiln.api.comparison import Comparison, compare
from raykiln.api.emitting import emit
from raykiln.api.health import Finding, doctor
from raykiln.api.jobs import check, init, list_kinds, resume, run, schema, submit, tune
from raykiln.api.listing import list_runs
from raykiln.api.models import export, load_model, register
from raykiln.api.pipelines import Pipeline, PipelineFailed, PipelineReport
from raykiln.api.predictions import evaluate, predict
from raykiln.api.probing import probe
from raykiln.api.removal import Removal, remove_runs
from raykiln.api.runs import Run, RunFailed, open_run
from raykiln.api.sharing import pack, unpack
from raykiln.api.space import Space, gc
from raykiln.api.verification import Verification, verify
