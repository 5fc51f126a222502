"""`raykiln llm ...`"""

from typing import Annotated

import typer

from raykiln.runs.storage import find_run_of
from raykiln.terminal import AsJson, RunName, StorageOption, printable, say_json

app = typer.Typer(no_args_is_help=True)


@app.callback()
def llm() -> None:
    """Use a trained language model."""


@app.command()
def generate(
    run: RunName,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many likeliest tokens; 0 for all.")] = 40,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")] = 0,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, with a run's final weights or else its newest checkpoint."""
    folder = find_run_of("llm", run, storage)

    import torch

    from raykiln.kinds.llm.trained import load_model

    trained = load_model(folder)
    if torch.cuda.is_available():
        trained.model.cuda()
    pieces = trained.stream(prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed)
    if as_json:
        completion = "".join(pieces)
        say_json({"prompt": prompt, "completion": completion, "text": prompt + completion})
        return
    print(printable(prompt), end="")
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()
