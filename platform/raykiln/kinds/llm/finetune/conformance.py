"""What `raykiln.testing` needs of `llm.finetune`."""

from pathlib import Path
from typing import Any

from raykiln.kinds.llm.finetune.driver import Inputs
from raykiln.kinds.llm.finetune.settings import FinetuneJob
from raykiln.kinds.llm.finetune.tuned import TunedModel
from raykiln.kinds.llm.toy import write_tiny_base
from raykiln.spec.values import EXAMPLES


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    (rows := folder / "rows.jsonl").write_bytes(b"".join((EXAMPLES / "orders.jsonl").read_bytes().splitlines(True)[:6]))
    tiny = {
        "model.init_from": write_tiny_base(folder / "base", "qwen3", num_hidden_layers=1),
        "data.files": [str(rows)],
    }
    return {"lora": tiny | {"train.batch": 2, "train.samples": 0, "train.precision": "fp32"}}


def score(model: TunedModel, job: FinetuneJob, inputs: Inputs) -> dict[str, float | None]:
    return {"val_loss": model.loss_on(inputs.pairs.val[index] for index in range(len(inputs.pairs.val)))}
