"""`node`."""

from typing import Annotated

import typer

from raykiln.launch import node
from raykiln.launch.dashboard_address import dashboard_url
from raykiln.launch.jobs import JobsClient, users_token
from raykiln.terminal import note

app = typer.Typer(no_args_is_help=True, help="Run Ray on this machine, as a part of a team's cluster.")

Ip = Annotated[str | None, typer.Option(metavar="ADDRESS", help="This machine's address, as the other nodes see it.")]
Cpus = Annotated[int | None, typer.Option(min=0, help="CPUs to offer to jobs. Default: all.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPUs to offer to jobs. Default: all.")]
Timeout = Annotated[float, typer.Option(min=0, help="Give up after this many seconds.")]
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
    node.become_head(ip, port, listen, dashboard_port, [*_offer(cpus, gpus), *(ray_options or ())])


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
    node.become_worker(head, ip, timeout, [*_offer(cpus, gpus), *(ray_options or ())])


@app.command()
def wait(
    nodes: Annotated[int, typer.Argument(min=1, help="How many, the head included.")],
    address: Annotated[str, typer.Option(metavar="URL")] = "http://127.0.0.1:8265",
    timeout: Timeout = 300,
) -> None:
    """Return once the cluster has this many nodes."""
    node.wait_for_nodes(JobsClient(dashboard_url(address), users_token()), nodes, timeout)


def _offer(cpus: int | None, gpus: int | None) -> list[str]:
    return [f"--num-{name}={count}" for name, count in (("cpus", cpus), ("gpus", gpus)) if count is not None]
