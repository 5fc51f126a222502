"""Sample tokens from a model."""

from collections.abc import Callable, Iterator, Sequence

import torch

from raykiln.kinds.llm.model import LayerCache
from raykiln.kinds.llm.sampling import Sampling
from raykiln.kinds.llm.shape import Shape


def sample_tokens(
    forward: Callable[..., torch.Tensor],
    shape: Shape,
    prompt: Sequence[int],
    *,
    vocab: int,
    temperature: float = 0.8,
    top_k: int = 40,
    rules: Sampling | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> Iterator[int]:
    """An endless continuation of `prompt`, drawn from the first `vocab` ids. Temperature 0 is greedy.

    `rules` stand in place of the temperature and `top_k`.
    """
    rules = rules or Sampling(temperature=temperature, top_k=top_k)
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    unread = tokens[-shape.context :]
    cache = [LayerCache() for _ in range(shape.layers)]
    while True:
        if cache[0].tokens + len(unread) > shape.context:
            # Cached keys hold their positions, so the window cannot slide. Start again from its later half.
            cache = [LayerCache() for _ in range(shape.layers)]
            unread = tokens[-max(1, shape.context // 2) :]
        with torch.no_grad():
            logits = forward(torch.tensor([unread], device=device), cache=cache)[0, -1, :vocab].double().cpu()
        unread = [rules.choose(logits, tokens, len(tokens) - len(prompt), generator)]
        tokens += unread
        yield unread[0]
