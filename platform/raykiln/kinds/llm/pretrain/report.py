"""What the report of an `llm.pretrain` run says."""

import math
from collections.abc import Mapping
from typing import Any

from raykiln.sdk import Report, RunFolder, Table

_LARGEST_EXPONENT = 700


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    def perplexity(loss: float) -> float:
        return math.exp(min(loss, _LARGEST_EXPONENT))

    loss, plan = result["val_loss"], run.record().plan
    sources = [
        {"source": name.removeprefix("val_loss_"), "loss": value, "perplexity": perplexity(value)}
        for name, value in result.items()
        if name.startswith("val_loss_")
    ]
    return Report(
        f"A model of {plan['parameters']:,} parameters has a loss of {loss:.4g} nats per token on held-out text, "
        f"which is a perplexity of {perplexity(loss):,.1f}. Both compare only with models of the same tokenizer.",
        [Table("Each source's validation text", sources)] if sources else [],
        assumptions=[
            "The validation text is like the text that the model will meet.",
        ],
        together=("sharpness", "sharpness_geometric", "ratio"),
    )
