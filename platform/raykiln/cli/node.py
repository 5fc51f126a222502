"""`node`."""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from raykiln.api import scheduled
from raykiln.cli.progress import ProgressView
from raykiln.cli.report import exit_with, print_run
from raykiln.client.queueing import start_queue
from raykiln.cluster.jobs_client import JobsClient, dashboard_url, users_token
from raykiln.errors import InputError
from raykiln.services import node, preemption_watch
from raykiln.services.preemption_notices import METADATA_VARIABLE, Cloud, MetadataServer
from raykiln.terminal import note

app = typer.Typer(no_args_is_help=True, help="Run Ray on this machine, as a part of a team's cluster.")

Ip = Annotated[str | None, typer.Option(metavar="ADDRESS", help="This machine's address, as the other nodes see it.")]
Cpus = Annotated[int | None, typer.Option(min=0, help="CPUs to offer to jobs. Default: all.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPUs to offer to jobs. Default: all.")]
Timeout = Annotated[float, typer.Option(min=0, help="Give up after this many seconds.")]
MetadataUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help=f"Where to ask for notices. Default: {METADATA_VARIABLE}, or the cloud's address."
    ),
]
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
    _become(node.head_start(ip, port, listen, dashboard_port, _options(cpus, gpus, ray_options)))


@app.command()
def join(
    head: Annotated[str, typer.Argument(metavar="HOST[:PORT]", help="The head.")],
    ray_options: RayOptions = None,
    ip: Ip = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    timeout: Timeout = 300,
    watch_preemption: Annotated[
        Cloud | None, typer.Option(help="Drain this node at that cloud's preemption notice, so that jobs checkpoint.")
    ] = None,
    metadata_url: MetadataUrl = None,
) -> None:
    """Be a worker node, until interrupted."""
    if metadata_url is not None and not watch_preemption:
        raise InputError("--metadata-url is for --watch-preemption. Add that, with aws or gcp, or remove it.")
    server = watch_preemption and MetadataServer(watch_preemption, metadata_url)
    start = node.worker_start(head, ip, timeout, _options(cpus, gpus, ray_options))
    if server:
        preemption_watch.spawn(server, os.getpid())  # `ray start` is about to take over this process's id.
    _become(start)


@app.command()
def watch(
    cloud: Annotated[Cloud, typer.Argument(help="Whose notices to watch for.")],
    node_id: Annotated[str | None, typer.Option(metavar="ID", help="Which node, if this machine has several.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Watch in the background, and return.")] = False,
    metadata_url: MetadataUrl = None,
) -> None:
    """Drain a node from plain `ray start` at a preemption notice. It ends with that node."""
    server, raylet = MetadataServer(cloud, metadata_url), preemption_watch.find_raylet(node_id)
    if detach:
        log = raylet.logs / "preemption_watch.log"
        preemption_watch.spawn(server, raylet.process.pid, log)
        note(f"Watching for preemption notices until node {raylet.node_id} ends. The log is {log}.")
    else:
        preemption_watch.watch(server, raylet, note)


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


def _options(cpus: int | None, gpus: int | None, ray_options: list[str] | None) -> list[str]:
    offer = [f"--num-{name}={count}" for name, count in (("cpus", cpus), ("gpus", gpus)) if count is not None]
    return node.with_agent_ports([*offer, *(ray_options or ())])
