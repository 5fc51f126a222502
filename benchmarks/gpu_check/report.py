"""The outcomes as they come, on the terminal and in JSON, and the speeds beside their targets."""

import json
import math
import re
import threading
from pathlib import Path
from typing import Any

from gpu_check.plan import MESHES
from gpu_check.processes import Outcome

DATA_SHEET_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H200|H100": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
}
"""Dense bf16, by a pattern of the card's name. The first that matches counts."""


def data_sheet_tflops(card: str | None) -> float | None:
    return next((peak for name, peak in DATA_SHEET_TFLOPS.items() if re.search(rf"\b({name})\b", card or "")), None)


class Report:
    def __init__(self, path: Path, on_gpu: bool, given_tflops: float | None) -> None:
        self._path, self._on_gpu, self._given_tflops = path, on_gpu, given_tflops
        self._lock = threading.Lock()
        self.parts: dict[str, Outcome] = {}
        self._write(finished=False)

    @property
    def failed(self) -> list[str]:
        return [name for name, outcome in self.parts.items() if not outcome["passed"]]

    def add(self, name: str, outcome: Outcome) -> None:
        with self._lock:
            self.parts[name] = outcome
            self._write(finished=False)
            figures = ", ".join(f"{key} {_text(value)}" for key, value in outcome.get("figures", {}).items())
            word, remark = ("ok", figures) if outcome["passed"] else ("FAILED", outcome["error"].partition("\n")[0])
            print(f"{word:6} {outcome['seconds']:5.1f} s  {name}  ({remark})", flush=True)

    def finish(self) -> None:
        self._write(finished=True)
        peak, speeds = self._peak(), self._speeds()
        print()
        if speeds:
            print(f"{'':44}{'s a step':>10}{'tokens/s':>12}{'MFU':>10}{'peak MiB':>10}")
        for name, each in speeds.items():
            step, tokens, mfu, memory = map(_text, each.values())
            print(f"{name:44}{step:>10}{tokens:>12}{mfu:>10}{memory:>10}")
        if peak:
            print(f"MFU is against {_text(peak['tflops'])} TFLOP/s, {peak['source']}.\n")
        for name, each in self._targets().items():
            wanted = f"{each['least']} to {each['most']}" if each["most"] else f"{each['least']} or more"
            print(f"{name:60}{_text(each['value']):>9}  {wanted:14}{each['verdict']}")
        failures = f" These failed: {'; '.join(self.failed)}." * bool(self.failed)
        print(f"\n{len(self.parts) - len(self.failed)} of {len(self.parts)} parts passed.{failures} See {self._path}.")

    def _write(self, finished: bool) -> None:
        whole = {"finished": finished, "passed": finished and not self.failed, "on_gpu": self._on_gpu}
        whole |= {"peak": self._peak(), "speeds": self._speeds(), "targets": self._targets(), "parts": self.parts}
        (draft := self._path.with_name(f".{self._path.name}")).write_text(json.dumps(whole, indent=2) + "\n")
        draft.replace(self._path)

    def _figure(self, part: str, name: str) -> Any:
        return self.parts.get(part, {}).get("figures", {}).get(name)

    def _peak(self) -> dict[str, Any] | None:
        sheet = data_sheet_tflops(self._figure("machine", "gpu")) if self._on_gpu else None
        measured = self._figure("speed: llm, Raykiln", "product_tflops")
        peaks = {
            "as given": self._given_tflops,
            "the data sheet's dense bf16 peak": sheet,
            "what a matrix product reached. A data sheet gives more: pass it with --peak-tflops": measured,
        }
        return next(({"tflops": peak, "source": source} for source, peak in peaks.items() if peak), None)

    def _speeds(self) -> dict[str, dict[str, float | None]]:
        speeds, peak = {}, (self._peak() or {}).get("tflops")
        for part in self.parts:
            if seconds := self._figure(part, "step_seconds"):
                tokens, flops = self._figure(part, "tokens"), self._figure(part, "flops")
                speeds[part.removeprefix("speed: ")] = {
                    "step_seconds": seconds,
                    "tokens_per_second": _over(tokens, seconds),
                    "mfu": _over(_over(flops, seconds * 1e12), peak),
                    "peak_mib": self._figure(part, "peak_mib"),
                }
        return speeds

    def _targets(self) -> dict[str, dict[str, Any]]:
        def speed_over(peer: str, ours: str) -> float | None:
            return _over(*(self._figure(f"speed: {name}", "step_seconds") for name in (peer, ours)))

        memory = _over(*(self._figure("speed: llm, Raykiln", name) for name in ("planned_mib", "peak_mib")))
        targets = {
            "llm: MFU": (self._speeds().get("llm, Raykiln", {}).get("mfu"), 0.45, None),
            "llm: speed over compiled transformers": (
                speed_over("llm, compiled transformers", "llm, Raykiln"),
                1.1,
                None,
            ),
            "llm: the plan's memory over the peak": (memory, 0.8, 1.25),
        }
        for name in MESHES:
            targets[f"{name}: speed over the direct model"] = (
                speed_over(f"{name}, direct", f"{name}, Raykiln"),
                1.5,
                None,
            )
        return {name: self._judge(*each) for name, each in targets.items()}

    def _judge(self, value: float | None, least: float, most: float | None) -> dict[str, Any]:
        verdict = "not measured"
        if value is not None:
            verdict = "met" if least <= value <= (most or math.inf) else "missed"
            verdict = verdict if self._on_gpu else "not judged on a CPU"
        return {"value": value, "least": least, "most": most, "verdict": verdict}


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"
    return "-" if value is None else str(value)
