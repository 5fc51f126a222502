"""What the checks share to give a model its inputs and to compare its answers."""

import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas

from raykiln import api
from raykiln.checks.job import load_document
from raykiln.spec.files import match_files
from raykiln.spec.values import as_list

SAME_SCORE = 1e-4
"""A model is scored again in other batches than in training, so the sums round differently."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def data_files(run: api.Run) -> dict[str, list[Path]]:
    """By the key in the job's `data`, those that are held out first."""
    data = getattr(load_document(run.folder.job_document()).job, "data", None)
    named = {key: as_list(getattr(data, key, None)) for key in ("test", "val", "train", "files")}
    paths = {key: each for key, each in named.items() if isinstance(each, list) and all(map(os.path.isabs, each))}
    return {key: match_files(patterns, f"data.{key}") for key, patterns in paths.items() if patterns}


def same_rows(one: pandas.DataFrame, other: pandas.DataFrame) -> bool:
    frames = (each.reset_index(drop=True) for each in (one, other))
    try:
        pandas.testing.assert_frame_equal(*frames, check_dtype=False, rtol=SAME_SCORE, atol=SAME_SCORE)
    except AssertionError:
        return False
    return True


def numbers_in(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in scores.items() if isinstance(value, numbers.Real)}
