"""`cluster`, and the option --cluster of the other commands."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from raykiln import api
from raykiln.terminal import CLUSTER_VARIABLE, AsJson, columns, command, note, say, say_json

app = typer.Typer(no_args_is_help=True, help="Save a cluster's address, storage and tracking under a name.")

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
