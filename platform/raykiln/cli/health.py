"""`doctor`."""

from dataclasses import asdict

import typer

from raykiln import api
from raykiln.cli.jobs import Address
from raykiln.terminal import AsJson, StorageOption, columns, note, say, say_json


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
