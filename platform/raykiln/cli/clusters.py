"""`cluster`, `up`, `down`, `ui` and `doctor`, and the option --cluster of the other commands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from raykiln import api
from raykiln.cli.jobs import Address
from raykiln.terminal import CLUSTER_VARIABLE, AsJson, StorageOption, columns, command, note, say, say_json

app = typer.Typer(no_args_is_help=True, help="Save a cluster's address, storage and tracking under a name.")

_MOST_NAMED_RUNS = 5

Name = Annotated[str, typer.Argument(metavar="NAME")]
Cluster = Annotated[
    str | None,
    typer.Option("--cluster", metavar="NAME", envvar=CLUSTER_VARIABLE, help="A profile from `raykiln cluster add`."),
]


def taking_a_cluster(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function, eval_str=True)
    if "cluster" in signature.parameters:
        return function

    @functools.wraps(function)
    def wrapped(*, cluster: str | None, **arguments: Any) -> Any:
        api.use_cluster(cluster)
        return function(**arguments)

    added = inspect.Parameter("cluster", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Cluster)
    parameters = [*signature.parameters.values(), added]
    wrapped.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    return wrapped


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


@app.command()
def add(
    name: Name,
    address: Annotated[str | None, _option("URL", "Ray's dashboard, as http://head:8265.")] = None,
    storage: Annotated[str | None, _option("DIR", "s3://BUCKET/PREFIX, or a folder that every node mounts.")] = None,
    tracking_uri: Annotated[str | None, _option("URL", "The MLflow server.")] = None,
    token_file: Annotated[str | None, _option("FILE", "A file that holds Ray's token.")] = None,
    s3_endpoint: Annotated[str | None, _option("URL", "An S3 server other than Amazon's.")] = None,
    cache: Annotated[str | None, _option("DIR", "Where prepared data goes, if not in the storage.")] = None,
    nodes_tracking_uri: Annotated[str | None, _option("URL", "MLflow, if the nodes know it by another name.")] = None,
    nodes_s3_endpoint: Annotated[str | None, _option("URL", "The S3 server, likewise.")] = None,
    as_json: AsJson = False,
) -> None:
    """Save a profile, or change the given settings of one. An empty value removes a setting."""
    saved = api.add_cluster(
        name,
        address=address,
        storage=storage,
        tracking_uri=tracking_uri,
        token_file=token_file,
        s3_endpoint=s3_endpoint,
        cache=cache,
        nodes_tracking_uri=nodes_tracking_uri,
        nodes_s3_endpoint=nodes_s3_endpoint,
    )
    _print({name: saved}, as_json)
    note(f"\nNext: {command('doctor', cluster=name)}")


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the profiles."""
    _print(clusters := api.list_clusters(), as_json)
    if not clusters:
        note(f"No clusters yet. Next: {command('cluster', 'add', 'NAME', '--address', 'URL')}")


@app.command()
def rm(name: Name) -> None:
    """Remove a profile. The cluster and its runs are left alone."""
    api.remove_cluster(name)


def _print(clusters: dict[str, dict[str, str]], as_json: bool) -> None:
    if as_json:
        say_json(clusters)
        return
    for name, settings in clusters.items():
        say(f"{name}\n{columns(settings.items(), indent='  ')}")


def up(
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs that Ray offers. May exceed the cores.")] = None,
    as_json: AsJson = False,
) -> None:
    """Start the embedded Ray and MLflow, and keep them up."""
    addresses = api.up(cpus=cpus, notify=note)
    if as_json:
        say_json(addresses)
        return
    say(columns([("Ray", addresses["ray_address"]), ("MLflow", addresses["tracking_uri"])]))
    note(f"\nNext: {command('run', 'JOB')}, and in the end {command('down')}")


def down(as_json: AsJson = False) -> None:
    """Stop the embedded cluster's runs at a checkpoint, then end Ray and MLflow."""
    ended = api.down(notify=note)
    if as_json:
        say_json(ended)
        return
    say(f"Ended {' and '.join(ended['services'])}." if ended["services"] else "Nothing was up.")
    if len(ended["runs"]) > _MOST_NAMED_RUNS:
        note(f"Next: {command('ls', '--status', 'stopped')}, and {command('resume', 'RUN')} for each that is to go on")
        return
    for run_id in ended["runs"]:
        note(f"Next: {command('resume', run_id)}")


def ui(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Open this run's page.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the pages, besides printing them.")] = True,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Open MLflow's page, starting it if needed, and Ray's if that is up."""
    pages = api.ui(run, browser=browser and not as_json, storage=storage, notify=note)
    if as_json:
        say_json(pages)
        return
    rows = [("MLflow", pages["mlflow_url"] or "")]
    if pages["ray_address"]:
        rows.append(("Ray", f"{pages['ray_address']} (it asks for the token in {pages['ray_token_file']})"))
    say(columns(rows))
    note(f"\nWhen you are done: {command('down')}")


def doctor(address: Address = None, storage: StorageOption = None, as_json: AsJson = False) -> None:
    """Check the cluster, versions, devices, storage and tracking from each node, and say how to fix them."""
    findings = api.doctor(address=address, storage=storage, notify=note)
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        say_json({"ok": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.level, finding.topic, finding.message))
            rows += [("", "", f"Fix: {finding.fix}")] if finding.fix else []
        say(columns(rows))
    raise typer.Exit(0 if healthy else 1)
