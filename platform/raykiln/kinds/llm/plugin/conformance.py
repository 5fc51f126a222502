"""What `raykiln.testing` needs of `llm.plugin`."""

from pathlib import Path
from typing import Any

from raykiln.kinds.llm.plugin.model import Plugin
from raykiln.kinds.llm.plugin.preflight import Inputs, rows_of
from raykiln.kinds.llm.plugin.settings import PluginJob
from raykiln.kinds.llm.toy import write_tiny_base
from raykiln.spec.values import EXAMPLES


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    lines = (EXAMPLES / "orders.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    (rows := folder / "rows.jsonl").write_text("".join(lines[:12]), encoding="utf-8")
    tiny: dict[str, Any] = {
        "base": write_tiny_base(folder / "base"),
        "data.files": [str(rows)],
        "data.val_fraction": 0.25,
    }
    # The bias trains to its end whatever the job's epochs, which would double the time.
    tiny |= {"plugin.width": 16, "train.weight_decay": 0.1, "baselines": ["base", "small_alone", "mixture"]}
    return {"llama": tiny}


def score(model: Plugin, job: PluginJob, inputs: Inputs) -> dict[str, float]:
    scores = model.score(rows_of(inputs.pairs.val))
    return {"val_loss": scores.pop("loss")} | scores
