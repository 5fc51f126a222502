"""What `llm.kv-compress` loses, saves and costs with its defaults, on the books in RAYKILN_TEST_DATA.

python benchmarks/llm_kv_compress.py quality [BASE...]    three seeds of each base, as local runs
python benchmarks/llm_kv_compress.py memory RUN           the bytes of a cache that the model has filled
python benchmarks/llm_kv_compress.py speed RUN            the time for a prompt, and for each further token
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from seeds import JOBS, spread
from transformers import DynamicCache

import raykiln
from raykiln.kinds.llm.kv_compress.scoring import held_bytes

BOOKS = Path(os.environ.get("RAYKILN_TEST_DATA", JOBS.parents[1] / "shared/data")) / "text"
BASES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
SEEDS, LONG, STEPS = 3, 4096, 12


def quality(*bases: str) -> None:
    for base in bases or BASES:
        overrides = [f"base={base}", f"data.files={BOOKS}/*.txt"]
        runs = [raykiln.run(JOBS / "llm/kv-compress.yaml", [*overrides, f"seed={n}"], local=True) for n in range(SEEDS)]
        results = [run.raise_if_failed().result for run in runs]
        caches = {name: [each["baselines"][name] for each in results] for name in results[0]["baselines"]}
        print(f"{base}: the runs {', '.join(run.id for run in runs)}\n")
        print("| Cache | Bits a value | KL | Perplexity |\n|---|---|---|---|")
        for name, rows in (caches | {"AQUA-KV": results}).items():
            kl, perplexity = spread((row["kl"] for row in rows), 4), spread(row["perplexity"] for row in rows)
            print(f"| {name} | {rows[0]['bits_per_value']:.3f} | {kl} | {perplexity} |")
        ratios = (each["kl"] / each["baselines"]["mean_subtracted"]["kl"] for each in results)
        print(f"\nKL over mean_subtracted's: {spread(ratios)}")
        print(*(f"{name}: {spread(each[name] for each in results)}" for name in ("r2_keys", "r2_values")), flush=True)


def book_ids(model, tokens: int) -> torch.Tensor:
    text = (BOOKS / "vanity-fair.txt").read_text(encoding="utf-8")[: 8 * tokens]
    return torch.tensor([model.coder.encode(text)[:tokens]], device=model.network.device)


@torch.no_grad()
def memory(run: str) -> None:
    """The last tokens come in a call of their own, so that the cache holds as many exact ones as it ever does."""
    model = raykiln.load_model(run)
    network, length = model.network, min(LONG, model.base.context)
    cache, recent = model.cache(), model.compression.recent_tokens - 1
    for ids in book_ids(model, length).split([length - recent, recent], dim=1):
        network(ids, cache=cache, logits_to_keep=1)
    print(f"Filled by the model with {length:,} tokens: {cache.nbytes():,} bytes")
    for dtype in (torch.float32, torch.bfloat16):
        own, plain = held_bytes(network, model.scheme, LONG, dtype)
        print(f"Filled with one token {LONG:,} times, in {dtype}: {own:,} bytes, {own / plain:.1%} of {plain:,}")
    print(f"Predictors: {sum(each.weight.nbytes + each.bias.nbytes for each in model.compression.predictors):,} bytes")


@torch.no_grad()
def speed(run: str) -> None:
    model = raykiln.load_model(run)
    model.use_gpu()
    network = model.network
    print("| Prompt | Cache | Prompt's seconds | Tokens a second |\n|---|---|---|---|")
    for length in sorted({256, 1024, min(LONG, model.base.context)}):
        ids = book_ids(model, length)
        for name, cache in {"exact": DynamicCache(config=network.config), "compressed": model.cache()}.items():
            seconds = []
            for step in ids.split([length - STEPS, *[1] * STEPS], dim=1):
                began = time.perf_counter()
                network(step, cache=cache, logits_to_keep=1).logits.argmax().item()
                seconds.append(time.perf_counter() - began)
            print(f"| {length:,} | {name} | {seconds[0]:.2f} | {1 / statistics.median(seconds[1:]):.1f} |", flush=True)


if __name__ == "__main__":
    command = {"quality": quality, "memory": memory, "speed": speed}.get(sys.argv[1] if sys.argv[1:] else "")
    sys.exit(command(*sys.argv[2:]) if command else __doc__)
