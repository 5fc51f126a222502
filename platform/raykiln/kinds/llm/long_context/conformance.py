"""What `raykiln.testing` needs of `llm.long-context`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.llm.long_context.model import LongContextModel
from raykiln.kinds.llm.long_context.settings import LongContextJob
from raykiln.kinds.llm.toy import write_tiny_base


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    document = " ".join(f"Box {number} has {number * 37 % 101} pins." for number in range(16))
    rows = [{"document": document, "question": f"Box {each}?", "answer": str(each * 37 % 101)} for each in (2, 9)]
    rows.append({"document": "Box 1 is red.", "question": "Box 1?", "answer": "red"})
    (file := folder / "questions.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    job = {"base": write_tiny_base(folder / "base"), "data.files": [str(file)], "window": 128, "answers.tokens": 3}
    return {"evicting": job | {"chunks.keep": 2, "eviction.capacity": 40, "eviction.outliers": "sink"}}


def score(model: LongContextModel, job: LongContextJob, data: Any) -> Mapping[str, float]:
    return model.evaluate(batch for file in sdk.match_files(job.data.files, "data.files") for batch in model.read(file))
