"""From a model's output to the columns of a prediction."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Subset

from raykiln.errors import InputError
from raykiln.kinds.torch.batches import describe, leaves


@dataclass(frozen=True)
class Meaning:
    """What the output stands for. The task does not say, so it is told from the target and the value of the loss."""

    sort: Literal["classes", "yes or no", "values"]
    are_logits: bool = False
    classes: Sequence[str] | None = None

    @classmethod
    def of(cls, output: Any, target: Any, loss: Tensor, names: Sequence[str] | None, criterion: Any) -> "Meaning":
        scores = _scores(output)
        if scores is None or not isinstance(target, Tensor) or scores.dim() > 2:
            return cls("values")
        scores, rows = scores.float(), len(scores)

        def is_the_loss(function: Any) -> bool:
            with contextlib.suppress(RuntimeError, ValueError):
                own = function(scores, target.float().reshape(scores.shape))
                return torch.allclose(own, loss.float(), rtol=1e-4)
            return False

        def named(count: int) -> Sequence[str] | None:
            return names if names and len(names) == count else None

        # With class weights, only the criterion's type tells.
        logits = isinstance(criterion, nn.BCEWithLogitsLoss) or is_the_loss(functional.binary_cross_entropy_with_logits)
        if logits or isinstance(criterion, nn.BCELoss) or is_the_loss(functional.binary_cross_entropy):
            return cls("yes or no", logits, named(2))
        indices = target.numel() == rows and not target.is_floating_point()
        if scores.numel() > rows and (indices or is_the_loss(functional.cross_entropy)):
            sum_to_one = scores.min() >= 0 and torch.allclose(scores.sum(1), torch.ones(rows), atol=1e-4)
            return cls("classes", not sum_to_one, named(scores.shape[1]))
        return cls("values")

    def columns(self, output: Any) -> dict[str, np.ndarray]:
        if self.sort == "values" or (scores := _scores(output)) is None:
            return raw_columns(output)
        scores = scores.float().reshape(len(scores), -1)
        if self.sort == "classes":
            chances = scores.softmax(1) if self.are_logits else scores
        elif (chances := scores.sigmoid() if self.are_logits else scores).shape[1] == 1:
            chances = torch.cat([1 - chances, chances], 1)
        else:
            return {"prediction": (chances > 0.5).long().cpu().numpy(), "probability": chances.cpu().numpy()}
        classes = np.array(self.classes or range(chances.shape[1]))
        best = (scores if self.sort == "classes" else chances).argmax(1).cpu().numpy()
        by_class = zip(classes, chances.cpu().numpy().T, strict=True)
        return {"prediction": classes[best]} | {f"probability_{name}": column for name, column in by_class}


def raw_columns(output: Any) -> dict[str, np.ndarray]:
    named: Mapping[Any, Any]
    if isinstance(output, Tensor) or _named_logits(output) is not None:
        named = {"prediction": _scores(output)}
    elif isinstance(output, Mapping):
        named = output
    else:
        named = {f"output_{place}": each for place, each in enumerate(leaves(output))}
    tensors = {str(name): each for name, each in named.items() if isinstance(each, Tensor) and each.dim()}
    if not tensors:
        found = f"The model returns {describe(output)}, which has no tensor with a row for each sample"
        raise InputError(f"{found}. Call raykiln.load_model(RUN).model yourself.")
    return {name: (t.float() if t.dtype == torch.bfloat16 else t).cpu().numpy() for name, t in tensors.items()}


def _named_logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def _scores(output: Any) -> Tensor | None:
    """The output itself, its `logits`, or the first of a tuple."""
    logits = _named_logits(output)
    parts = [logits] if logits is not None else output if isinstance(output, tuple | list) else [output]
    return next((each for each in parts if isinstance(each, Tensor) and each.dim()), None)


def class_names(data: Any, key: str | None) -> list[str] | None:
    """As torchvision's data sets and Hugging Face's keep them."""
    while isinstance(data, Subset):
        data = data.dataset
    features = getattr(data, "features", None)
    names = (
        getattr(features.get(key), "names", None) if isinstance(features, Mapping) else getattr(data, "classes", None)
    )
    return list(names) if isinstance(names, list | tuple) and all(isinstance(each, str) for each in names) else None
