"""The peers in llm_speed.py, each written as its users would. `python llm_peers.py NAME THREADS` prints JSON."""

import json
import sys
import tempfile
import time

LAYERS, HEADS, WIDTH, CONTEXT, VOCAB, BATCH = 4, 4, 256, 256, 8192, 16
STEPS = 21
"""The first is not timed."""


def plain_model():
    import torch
    from torch import nn
    from torch.nn import functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

        def forward(self, hidden):
            heads = self.qkv(self.first(hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
            return hidden + self.down(functional.gelu(self.up(self.second(hidden)), approximate="tanh"))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Parameter(0.02 * torch.randn(VOCAB, WIDTH))
            self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
            self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

        def forward(self, inputs, targets):
            logits = self.blocks(functional.embedding(inputs, self.tokens) + self.places) @ self.tokens.T
            return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    return Model()


def timed(step) -> dict[str, float]:
    import torch

    ends = []
    for _ in range(STEPS):
        tokens = torch.randint(VOCAB, (BATCH, CONTEXT + 1))
        step(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        ends.append(time.time())
    return {"tokens_per_second": (STEPS - 1) * BATCH * CONTEXT / (ends[-1] - ends[0])}


def plain_loop(model, loss_of) -> dict[str, float]:
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)

    def step(inputs, targets):
        loss_of(inputs, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return timed(step)


def eager_transformers(threads: int) -> dict[str, float]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    shape = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "n_positions": CONTEXT, "vocab_size": VOCAB}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **no_dropout, use_cache=False))
    return plain_loop(model, lambda inputs, targets: model(inputs, labels=inputs).loss)


def compiled_loop(threads: int) -> dict[str, float]:
    import torch

    torch.set_num_threads(threads)
    model = torch.compile(plain_model())
    return plain_loop(model, torch.autocast("cpu", torch.bfloat16)(model.__call__))


def by_hand(threads: int) -> dict[str, float]:
    import ray.train
    from ray.train.torch import TorchTrainer

    def train():
        import deepspeed
        import torch

        torch.set_num_threads(threads)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it would compile for a minute first.
        model, autocast = plain_model(), {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []}
        config = {"train_batch_size": BATCH, "gradient_clipping": 1.0, "torch_autocast": autocast}
        config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 10_000_000}
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

        def step(inputs, targets):
            engine.backward(engine(inputs, targets))
            engine.step()

        return timed(step)

    with tempfile.TemporaryDirectory() as storage:
        scaling = ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": threads})
        run = ray.train.RunConfig(storage_path=storage)
        return TorchTrainer(train, scaling_config=scaling, run_config=run).fit().return_value


if __name__ == "__main__":
    peer = {each.__name__: each for each in (eager_transformers, compiled_loop, by_hand)}[sys.argv[1]]
    print("\nresult", json.dumps(peer(int(sys.argv[2]))), flush=True)
