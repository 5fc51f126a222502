"""What `raykiln.testing` needs of `llm.kv-compress`."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from raykiln.kinds.llm.kv_compress.model import CompressedModel
from raykiln.kinds.llm.kv_compress.preflight import Inputs
from raykiln.kinds.llm.kv_compress.settings import KvCompressJob
from raykiln.kinds.llm.toy import write_tiny_base


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    text = shutil.copy(shlex.__file__, folder / "text.txt")
    sizes = {"recent_tokens": 16, "window_tokens": 48}
    return {"llama": {"base": write_tiny_base(folder / "base"), "data.files": [str(text)], **sizes}}


def score(model: CompressedModel, job: KvCompressJob, inputs: Inputs) -> dict[str, float]:
    scores = model.score(inputs.held_out)
    return {name: scores[name] for name in ("kl", "perplexity", "bits_per_value")}
