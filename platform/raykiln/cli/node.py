"""`node`."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from raykiln.api import scheduled
from raykiln.cli.progress import ProgressView
from raykiln.cli.report import exit_with, print_run
from raykiln.client.queueing import start_queue
from raykiln.cluster.jobs_client import JobsClient, dashboard_url, users_token
from raykiln.services import node
from raykiln.terminal import note

app = typer.Typer(no_args_is_help=True, help="Run Ray on this machine, as a part of a team's cluster.")

Ip = Annotated[str | None, typer.Option(metavar="ADDRESS", help="This machine's address, as the other nodes see it.")]
Cpus = Annotated[int | None, typer.Option(min=0, help="CPUs to offer to jobs. Default: all.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPUs to offer to jobs. Default: all.")]
Timeout = Annotated[float, typer.Option(min=0, help="Give up after this many seconds.")]
RunId = Annotated[str, typer.Option("--id", metavar="ID")]
RayOptions = Annotated[list[str] | None, typer.Argument(metavar="[-- OPTION...]", help="Go to `ray start`.")]


@app.command()
def head(
    ray_options: RayOptions = None,
    listen: Annotated[str, typer.Option(metavar="ADDRESS", help="Where the dashboard takes jobs.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port that nodes join.")] = 6379,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65535)] = 8265,
    ip: Ip = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
) -> None:
    """Be the cluster's head, until interrupted."""
    if path := node.ensure_token():
        note(f"Made a token in {path}. Every node and every user needs a copy.")
    _become(node.head_start(ip, port, listen, dashboard_port, [*_offer(cpus, gpus), *(ray_options or ())]))


@app.command()
def join(
    head: Annotated[str, typer.Argument(metavar="HOST[:PORT]", help="The head.")],
    ray_options: RayOptions = None,
    ip: Ip = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    timeout: Timeout = 300,
) -> None:
    """Be a worker node, until interrupted."""
    _become(node.worker_start(head, ip, timeout, [*_offer(cpus, gpus), *(ray_options or ())]))


@app.command()
def wait(
    nodes: Annotated[int, typer.Argument(min=1, help="How many, the head included.")],
    address: Annotated[str, typer.Option(metavar="URL")] = "http://127.0.0.1:8265",
    timeout: Timeout = 300,
) -> None:
    """Return once the cluster has this many nodes."""
    node.wait_for_nodes(JobsClient(dashboard_url(address), users_token()), nodes, timeout)


@app.command()
def queue(
    address: Annotated[str, typer.Option(metavar="URL")] = "http://127.0.0.1:8265", timeout: Timeout = 300
) -> None:
    """Take up the jobs that were waiting or running, on a head that plain `ray start` has started again."""
    node.wait_for_nodes(jobs := JobsClient(dashboard_url(address), users_token()), 1, timeout)
    note(f"The queue is in Ray job {job_id}." if (job_id := start_queue(jobs)) else "This head keeps its own queue.")


@app.command(hidden=True)
def kuberay(job: str, run_id: RunId, address: Annotated[str, typer.Option(metavar="URL")]) -> None:
    """The entry point of a RayJob from `submit --emit kuberay`."""
    with ProgressView() as view:
        run = scheduled.try_on_kuberay(job, run_id, address, view.notify, view.watch)
    # KubeRay answers every exit code but 0 with a new cluster.
    if run.status == "stopped" and not run.folder.interrupted():
        print_run(run, as_json=False)
    else:
        exit_with(run, as_json=False)


@app.command(hidden=True)
def slurm(run_id: RunId, gpus: Annotated[int, typer.Option(min=0)] = 0) -> None:
    """The batch step of a script from `submit --emit slurm`. The job file comes on standard input."""
    with ProgressView() as view:
        run = scheduled.try_on_slurm(sys.stdin.buffer.read(), run_id, gpus, view.notify, view.watch)
    if run is None:
        raise typer.Exit(128 + signal.SIGINT)
    exit_with(run, as_json=False)


def _become(start: node.RayStart) -> NoReturn:
    note(f"Ray's logs will be in {start.folder / 'ray/session_latest/logs'}.")
    start.become()


def _offer(cpus: int | None, gpus: int | None) -> list[str]:
    return [f"--num-{name}={count}" for name, count in (("cpus", cpus), ("gpus", gpus)) if count is not None]
