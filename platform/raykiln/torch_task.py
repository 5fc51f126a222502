"""What a job of kind `torch` trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class TorchTask:
    """What the function that a job's `task` names returns. Build it on the CPU."""

    model: "torch.nn.Module"
    train: Any
    """Any data set with `len` and `[index]`. A sample is `(input, target)`, or a dict."""
    loss: Callable[[Any, Any], Any]
    """`loss(output, target)`: the mean over a batch."""
    val: Any = None
    """As `train`. The run keeps the model that scores best on it."""
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None
    """`{name: function(output, target)}`. Each gets the whole validation set, and is reported as `val_<name>`."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of samples. The default stacks them."""
    optimizer: "torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None" = None
    """An optimiser, or a function that makes one from the parameters. The default is the job's `optimizer`."""
    prepare: Callable[[Any], Any] | None = None
    """For `raykiln predict` and `raykiln eval`: turns a row of new data, or an image, into a sample's input."""
    target: str | None = None
    """The key of a dict that holds the target. The default is `labels`, `label`, `target`, `targets` or `y`."""
