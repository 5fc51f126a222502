"""The keys that the family's kinds share."""

from typing import Annotated, Any

from pydantic import Field

from raykiln import sdk

Strengths = Annotated[list[Annotated[float, Field(ge=0)]], sdk.OneOrMany, Field(min_length=1, max_length=32)]

_LEAST_STEPS, _LEAST_EPOCHS = 1200, 12


class NetworksJob(sdk.TableJob):
    steps: sdk.Count | sdk.Auto = "auto"
    """Of each network's training. auto is 1,200, or 12 passes over a large table."""
    lr: sdk.Positive = 0.01
    """AdamW's first learning rate. It falls to 0."""

    def training(self, rows: int) -> dict[str, Any]:
        """Options for `fit`, which suit a table of this many rows."""
        batch = min(max(rows // 64, 128), 1024)
        steps = max(_LEAST_STEPS, _LEAST_EPOCHS * rows // batch) if self.steps == "auto" else self.steps
        return {"batch": batch, "steps": steps, "lr": self.lr, "cosine": True, "patience": None}
