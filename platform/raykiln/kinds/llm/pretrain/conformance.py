"""What `raykiln.testing` needs of `llm.pretrain`."""

import ast
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.pretrain.settings import PretrainJob
from raykiln.kinds.llm.trained import LanguageModel


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    text = shutil.copy(ast.__file__, folder / "text.txt")
    tiny = {"data.files": [str(text)], "data.tokenizer": "bpe:300", "model.layers": 1, "model.width": 32}
    tiny |= {"model.context": 32, "train.steps": 6, "train.batch": 4, "train.precision": "fp32"}
    return {"llama": tiny, "gpt2": tiny | {"model.family": "gpt2", "optimizer.name": "muon", "train.zero": 3}}


@torch.no_grad()
def score(model: LanguageModel, job: PretrainJob, corpus: Corpus) -> dict[str, float]:
    tokens, context = torch.tensor(corpus.tokens("val").astype("int64")), job.model.context
    windows = (tokens[start : start + context + 1] for start in range(0, len(tokens) - 1, context))
    total = sum(cross_entropy(model.model(each[None, :-1])[0], each[1:], reduction="sum").item() for each in windows)
    return {"val_loss": total / (len(tokens) - 1)}
