"""`verify`."""

from typing import Annotated

import typer

from raykiln import api
from raykiln.cli.jobs import Address, JobFile, Local, OverrideWords
from raykiln.cli.progress import ProgressView
from raykiln.terminal import AsJson, StorageOption, columns, command, note, say, say_json


def verify(
    job: JobFile,
    overrides: OverrideWords = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference that passes.")] = 1e-4,
    local: Local = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Run a short version of a job twice, kill a worker in one, and report the largest difference."""
    with ProgressView(plain=local) as view:
        found = api.verify(
            job,
            overrides or (),
            tolerance=tolerance,
            local=local,
            address=address,
            storage=storage,
            notify=view.notify,
            watch=view.watch,
        )
    if as_json:
        say_json(found.to_json())
    else:
        _print(found)
    raise typer.Exit(0 if found.passed else 1)


def _print(found: api.Verification) -> None:
    (name, largest), broken = found.largest, found.broken
    fault = "had its attempt ended" if broken.record.submission.local else "lost a worker"
    say(f"Run {broken.id} {fault}, and went on from step {broken.record.attempts[1].from_step}.")
    say(f"Its largest differences from the unbroken run {found.unbroken.id}:")
    ranked = sorted(found.differences.items(), key=lambda item: (-item[1], item[0] != "weights", "loss" not in item[0]))
    say(columns(((each, f"{gap:.3g}") for each, gap in ranked[:8]), indent="  "))
    size = f"the largest of {len(ranked)} differences is {largest:.3g}{f', in {name}' if largest else ''}"
    if not found.passed:
        say(f"Failed: {size}, and the tolerance is {found.tolerance:g}.")
        note("On GPUs some kernels are not deterministic, and bf16 magnifies that. Try train.precision=fp32.")
    elif largest > found.tolerance:
        say(f"It recovered, and {size}. As documented, this learner draws new samples after a resume.")
    else:
        say(f"Passed: {size}.")
    note(f"\nNext: {command('compare', found.unbroken.id, broken.id)}")
