"""What runs, in which process, and for how long at most."""

from dataclasses import dataclass
from typing import Any

from gpu_check.processes import Part, Stage

_REFERENCES_BY, _CHECKS_BY, _ALL_BY = 90, 250, 460
"""Seconds from the start."""

_BF16, _COMPILED = {"train.precision": "bf16"}, {"train.zero": 2, "train.compile": True}
"""ZeRO-2 packs the parameters into one buffer, and compiled code fails on any that lies misaligned there."""
_EITHER_KIND = {
    "ZeRO-0": {"train.zero": 0},
    "ZeRO-1, accumulating": {"train.zero": 1, "train.micro_batch": 1},
    "ZeRO-2, recomputing": {"train.zero": 2, "train.activation_checkpointing": True},
    "ZeRO-2, offloaded": {"train.zero": 2, "train.offload": True},
    "bf16": _BF16,
}
_CHANGES = {
    "llm": _EITHER_KIND | {"ZeRO-3": {"train.zero": 3}, "ZeRO-3, offloaded": {"train.zero": 3, "train.offload": True}},
    "mesh": _EITHER_KIND,
}
MESHES = {"mesh of width 64": (64, 1_000_000), "mesh of width 256": (256, 300_000)}
"""The width and the points of each that is timed."""


@dataclass(frozen=True)
class Setup:
    device: str
    """cuda, or cpu, on which the timed models are toys."""
    backend: str | None = None
    """For torch.compile, in place of Inductor."""


def stages(setup: Setup, only: str = "") -> list[Stage]:
    def part(name: str, function: str, seconds: float, **arguments: Any) -> Part:
        return Part(name, f"gpu_check.{function}", seconds, {"setup": setup, **arguments})

    references = [part(f"{kind}: losses on the CPU", "checks:reference", 45, kind=kind) for kind in _CHANGES]
    # Compiling it takes minutes of one core, and little of the GPU, so that is done beside the checks.
    lanes = {"peer": [part("speed: llm, compiling transformers", "peers:prepare_llama", 220, compiled=True)]}
    for kind, changes in _CHANGES.items():
        lanes[kind] = [
            *(part(f"{kind}: {name}", "checks:losses", 60, kind=kind, changes=each) for name, each in changes.items()),
            part(f"{kind}: resume", "checks:resume", 60, kind=kind),
            part(f"{kind}: the CPU's checkpoint", "checks:fork", 60, kind=kind),
        ]
        for name, each in {"compiled": _COMPILED, "compiled, bf16": _COMPILED | _BF16}.items():
            lanes[f"{kind} {name}"] = [part(f"{kind}: {name}", "checks:losses", 150, kind=kind, changes=each)]
    lanes["mesh"].append(part("mesh: kernel", "checks:mesh_kernel", 60))
    lanes["mesh kernel"] = [part("mesh: kernel, compiled", "checks:mesh_kernel", 150, compiled=True)]
    # Finding the peer's micro-batch fills the card, so that comes before the checks.
    sizing = part("speed: llm, sizing transformers", "peers:prepare_llama", 75, compiled=False)

    timed = [
        ("peer", part("speed: llm, compiled transformers", "peers:llama", 45, compiled=True)),
        ("peer", part("speed: llm, eager transformers", "peers:llama", 45, compiled=False)),
        ("llm", part("speed: llm, Raykiln", "speed:llama", 150)),
    ]
    for name, (width, points) in MESHES.items():
        timed.append(("mesh", part(f"speed: {name}, Raykiln", "speed:mesh", 100, width=width, points=points)))
        timed.append(("mesh", part(f"speed: {name}, direct", "peers:mesh", 30, width=width, points=points)))

    # A timed part has no time for what prepares it.
    needs = {timed[0][1].name: [sizing, *lanes["peer"]], timed[1][1].name: [sizing]}
    wanted = [only, *(each.name for name, parts in needs.items() if only in name for each in parts)]
    first = _having(wanted, Stage({"peer": [sizing]}, _REFERENCES_BY))
    later = [Stage(lanes, _CHECKS_BY), *(Stage({process: [each]}, _ALL_BY) for process, each in timed)]
    # DeepSpeed keeps state about its first device, so the CPU's runs have their own process.
    whole = [Stage({"cpu": references, **first.lanes}, first.ends_by), *(_having(wanted, stage) for stage in later)]
    return whole if setup.device == "cuda" else [_in_one_process(stage) for stage in whole]


def _having(texts: list[str], stage: Stage) -> Stage:
    lanes = {
        name: [each for each in parts if any(text in each.name for text in texts)]
        for name, parts in stage.lanes.items()
    }
    return Stage({name: parts for name, parts in lanes.items() if parts}, stage.ends_by)


def _in_one_process(stage: Stage) -> Stage:
    """On a CPU the imports of each further process would take longer than its parts."""
    return Stage({"cpu": [part for parts in stage.lanes.values() for part in parts]}, _ALL_BY)
