"""The kind `table.kan`, and its keys."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from raykiln import sdk
from raykiln.kinds.table.settings import NetworksJob, Strengths

_HERE = "raykiln.kinds.table.kan"
MOST_CURVES = 100
_Width = Annotated[int, Field(ge=1, le=4096)]


class KanJob(NetworksJob):
    """Predict a column of a table with a Kolmogorov-Arnold network."""

    MEMORY_ADVICE: ClassVar[str] = "Lower hidden or grid, or list fewer columns in data.inputs."

    hidden: Annotated[list[_Width], sdk.OneOrMany] = Field(default=[16], min_length=1, max_length=8)
    """The units of each hidden layer."""
    code: Annotated[int, Field(ge=0, le=64)] = 3
    """Numbers that an edge stores, from which its curve is generated. 0 stores the curves: a plain KAN."""
    grid: Annotated[int, Field(ge=1, le=100)] = 5
    """Intervals of each edge's cubic spline."""
    smoothing: Strengths = Field(default=[1.5, 0.4, 0.1, 0.005])
    """Weights of the penalty on rough curves. Networks are trained with each, and validation picks among them."""
    repeats: Annotated[int, Field(ge=1, le=32)] = 2
    """Networks for each smoothing."""

    def shortened(self) -> dict[str, Any]:
        return {"smoothing": self.smoothing[:1], "repeats": 2, "steps": 30}


KAN = sdk.table_kind(
    name="table.kan",
    summary="Predict a column of a table with MetaKAN: a small, smooth model whose curves can be plotted.",
    job=KanJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    preflight="raykiln.kinds.table.outliers:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.method:KanModel",
    report=f"{_HERE}.report:report",
)
