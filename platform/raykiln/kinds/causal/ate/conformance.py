"""What `raykiln.testing` needs of `causal.ate`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate.folds import Rows, in_row_order
from raykiln.kinds.causal.ate.model import Effects
from raykiln.kinds.causal.ate.settings import AteJob
from raykiln.kinds.causal.ate.study import Study


def write_tiny_encoder(folder: Path, words: list[str]) -> str:
    """An untrained BERT that knows these words."""
    import torch
    import transformers

    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    rows = pd.read_csv(sdk.EXAMPLES / "course.csv", nrows=240).assign(person=np.arange(240) // 2)
    rows.assign(note="from the " + rows["region"]).to_csv(file := folder / "course.csv", index=False)
    encoder = write_tiny_encoder(folder / "encoder", ["from", "the", *rows["region"].unique()])
    with_text = {"data.covariates": ["age"], "data.text": "note", "encoder": encoder, "data.group": "person"}
    return {
        "columns": {"data.files": str(file), "learner": ["lasso", "boosting"]},
        "text": {"data.files": str(file), "estimator": "plr", "learner": "linear"} | with_text,
    }


def score(model: Effects, job: AteJob, study: Study) -> dict[str, float]:
    """Each row is predicted again by the saved models that did not see it."""
    rows, repeats = Rows.of(study.frame, model.roles, model.vectors(study.frame)), []
    for repeat in range(job.repeats):
        folds, own = rows.folds(job, repeat), model.folds[repeat * job.folds : (repeat + 1) * job.folds]
        repeats.append(in_row_order(folds, [each.predict(*rows.inputs(folds == n)) for n, each in enumerate(own)]))
    found = model.method.effect(rows, model.roles, repeats)
    return {name: value for name, value in found.items() if isinstance(value, float)}
