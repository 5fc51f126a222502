"""Save a checkpoint from outside the training loop, as a kind with a loop of its own does."""

import torch

from raykiln.engines.gradient.state import save_checkpoint
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.optim.blockwise import blockwise_adamw
from raykiln.runs.attempt import Attempt
from raykiln.spec.placement import Placement


def step_and_save(world, job, folder):
    """The weights that were saved, after one step."""
    model = Transformer(job.model.shape(50), job.seed)
    optimizer = blockwise_adamw(model, job.optimizer.ratios())
    engine = ZeroEngine(model, optimizer, job.train, world, accumulation=1, bf16=False)
    tokens = torch.arange(32)[None]
    engine.accumulate(engine(tokens, tokens))
    save_checkpoint(engine, Attempt(job, folder, 1, Placement(world.size)), world, 1, {})
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
