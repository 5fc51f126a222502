"""`raykiln llm ...`"""

import os
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from raykiln.data.settings import Quoting
from raykiln.errors import InputError
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.kinds.llm.model.shape import MOST_NEW_TOKENS
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.wording import naming_keys_as
from raykiln.runs.lookup import find_run_of
from raykiln.runs.references import is_hub_id, is_registered, locate_model
from raykiln.spec.values import Delimiter
from raykiln.storage.store import open_store
from raykiln.terminal import AsJson, StorageOption, columns, command, note, printable, say, say_json, show

if TYPE_CHECKING:
    from raykiln.kinds.llm.trained import LanguageModel

_MOST_PROBES = 10_000
_USUAL_TEXT = "stdlib:pydoc_data/topics.py"
_BAD_OPTION = {
    "files": "FILES must be files, folders or patterns on this machine.",
    "text_field": "--text-field is empty. Name the column or JSON key that holds the text.",
    "encoding": "--encoding names no encoding. Common ones are utf-8, cp1252 and latin-1.",
}

ModelName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, a Hugging Face folder, or a hub id as owner/name.")
]
TextField = Annotated[str, typer.Option(help="The column or JSON key that holds the text.")]
TextEncoding = Annotated[str, typer.Option(help="The encoding of files without a byte-order mark.")]
CellDelimiter = Annotated[Delimiter, typer.Option(metavar="CHARACTER", help="Between the cells of a table.")]
Quotes = Annotated[Quoting, typer.Option(help="Whether quotes in a table wrap a cell (csv) or are text.")]
Context = Annotated[int | None, typer.Option(min=1, help="Tokens in a window. Default: the model's, up to 4,096.")]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")]
AllowPickle = Annotated[bool, typer.Option("--allow-pickle", help="Read pickled weights, if there are no others.")]

app = typer.Typer(no_args_is_help=True)


def _as_option(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@app.callback()
def llm() -> None:
    """Use a trained language model."""


@app.command()
def generate(
    run: ModelName,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt through the model's chat template.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_NEW_TOKENS, help="The most tokens to add. Default: the model's, or 200."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 always takes the likeliest token. Default: the model's, or 0.8.")
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=0, help="Draw from this many likeliest tokens; 0 for all. Default: the model's, or 40."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")] = 0,
    trust_remote_code: TrustCode = False,
    allow_pickle: AllowPickle = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, with a run's final weights or else its best checkpoint so far."""
    trained = _load(_find(run, storage, trust_remote_code, allow_pickle))
    pieces = trained.stream(prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed, chat=chat)
    lead = prompt + "\n" * chat
    if as_json:
        completion = "".join(pieces)
        say_json({"prompt": prompt, "completion": completion, "text": lead + completion})
        return
    print(printable(lead), end="")
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


@app.command("eval")
@naming_keys_as(_as_option)
def evaluate(
    run: ModelName,
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help="Text, in any format that training reads.")],
    context: Context = None,
    text_field: TextField = "text",
    encoding: TextEncoding = "utf-8",
    delimiter: CellDelimiter = "auto",
    quotes: Quotes = "auto",
    trust_remote_code: TrustCode = False,
    allow_pickle: AllowPickle = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Give a model's loss and bits per byte on some text."""
    data, origin = (
        _data(files, text_field, encoding, delimiter, quotes),
        _find(run, storage, trust_remote_code, allow_pickle),
    )

    from raykiln.kinds.llm import scoring

    scores = scoring.evaluate(_load(origin), data, context)
    if as_json:
        say_json(scores)
    else:
        say(columns((name.replace("_", " "), show(value)) for name, value in scores.items()))


@app.command()
@naming_keys_as(_as_option)
def sharpness(
    run: ModelName,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILES]...", help="Text. Default: a run's validation text.")
    ] = None,
    context: Context = None,
    probes: Annotated[int, typer.Option(min=1, max=_MOST_PROBES, help="Batches of about 1,024 tokens to average.")] = 8,
    text_field: TextField = "text",
    encoding: TextEncoding = "utf-8",
    delimiter: CellDelimiter = "auto",
    quotes: Quotes = "auto",
    trust_remote_code: TrustCode = False,
    allow_pickle: AllowPickle = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Measure the sharpness of each block type of a trained model."""
    origin = _find(run, storage, trust_remote_code, allow_pickle)

    from raykiln.kinds.llm import scoring
    from raykiln.kinds.llm.pretrain.driver import validation_tokens

    trained = _load(origin)
    if origin.run and origin.run.record().kind == "llm.pretrain" and not files:
        tokens = validation_tokens(origin.run, open_store(origin.run.record().submission.cache))
    else:
        if not files:
            note("No text was given, so it is measured on Python's own manual. Name files to use yours.")
        data = _data(files or [_USUAL_TEXT], text_field, encoding, delimiter, quotes)
        tokens = scoring.first_tokens(trained, data)
    found = scoring.sharpness(trained, tokens, context, probes)
    if as_json:
        say_json(found)
        return
    rows = [(block, f"{found['sharpness'][block]:.2e}", f"{found['geometric'][block]:.2e}") for block in found["order"]]
    say(columns([("BLOCK", "SHARPNESS", "GEOMETRIC MEAN"), *rows]))
    say(f"\n{' < '.join(found['order'])}, on {found['tokens']:,} tokens")


def _find(name: str, storage: str | None, code: bool, pickle: bool) -> Origin:
    if is_registered(name):
        export = command("export", name, "DIR")
        raise InputError(f"This command takes no registered model. Run `{export}`, and give it DIR.")
    location = locate_model(name, storage)
    if "/" not in name and (is_hub_id(location) or not os.path.exists(name)) and "://" not in location:
        # A bare word that names nothing is more likely a mistyped run than a model, and is not sent to the hub.
        location = str(find_run_of("llm", name, storage).store)
    return Origin.at(location, Allowed(code, pickle, "--"))


def _data(files: list[str], text_field: str, encoding: str, delimiter: Delimiter, quotes: Quoting) -> DataSettings:
    try:
        data = DataSettings(files=files, text_field=text_field, encoding=encoding, delimiter=delimiter, quotes=quotes)
    except ValidationError as error:
        raise InputError(_BAD_OPTION[str(error.errors()[0]["loc"][0])]) from None
    list_sources(data)
    return data


def _load(origin: Origin) -> "LanguageModel":
    from raykiln.kinds.llm.trained import load_origin

    (trained := load_origin(origin)).use_gpu()
    return trained
