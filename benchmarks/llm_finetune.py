"""Scored tokens a second of `llm.finetune`, beside TRL's `SFTTrainer`, on SmolLM2 and the E2E restaurant data.

python benchmarks/llm_finetune.py lora|full [SEEDS], on an idle machine. It needs Raykiln's extra `benchmarks`.

Both take the same rows, batch, constant rate and adapter. All else is at its default. With LoRA, TRL also runs
without its recomputation of activations. One function scores every trained model, in fp32.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas
from seeds import spread

import raykiln
from raykiln.offline import silence_telemetry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("RAYKILN_TEST_DATA", "../shared/data"), "e2e/devel-fixed.no-ol.csv")
BATCH, STEPS, VAL_ROWS = 8, 10, 24
RATES = {"lora": 4e-4, "full": 2e-5}


def rows() -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """No prompt is on both sides."""
    table = pandas.read_csv(DATA)
    pairs = pandas.DataFrame({"prompt": table.mr + "\nDescription:", "completion": " " + table.ref})
    held_out = table.mr.map(lambda text: zlib.crc32(text.encode()) % 5 == 0)
    return pairs[~held_out].sample(BATCH * STEPS, random_state=0), pairs[held_out].sample(VAL_ROWS, random_state=0)


def answer_ids(tokenizer, text: str) -> list[int]:
    return [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]


def val_loss(network, tokenizer) -> float:
    import torch

    total = count = 0
    for prompt, completion in rows()[1].itertuples(index=False):
        asked, answer = tokenizer(prompt).input_ids, answer_ids(tokenizer, completion)
        with torch.no_grad():
            logits = network(input_ids=torch.tensor([asked + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    return total / count


def ours(mode: str, seed: int, folder: Path) -> tuple[float, float]:
    from transformers import AutoTokenizer

    for name, frame in zip(("train", "val"), rows(), strict=True):
        frame.to_json(folder / f"{name}.jsonl", orient="records", lines=True)
    job = {
        "kind": "llm.finetune",
        "seed": seed,
        "model": {"init_from": MODEL},
        "data": {"files": str(folder / "train.jsonl"), "val_files": str(folder / "val.jsonl")},
        "lora": {} if mode == "lora" else None,
        "optimizer": {"lr": RATES[mode], "warmup_steps": 0, "min_lr_fraction": 1},
        "train": {"epochs": 1, "batch": BATCH, "samples": 0},
    }
    run = raykiln.run(job)
    loss = val_loss(raykiln.load_model(run).model.network, AutoTokenizer.from_pretrained(MODEL))
    assert abs(loss - run.result["val_loss"]) < 1e-3, (loss, run.result)
    return run.result["scored_tokens_per_second"], loss


def trl(mode: str, seed: int, folder: Path, **changes: bool) -> tuple[float, float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__) -> None:
            ends.append(time.perf_counter())

    set_seed(seed)
    settings = {"num_train_epochs": 1, "learning_rate": RATES[mode], "lr_scheduler_type": "constant", "seed": seed}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    trainer = SFTTrainer(
        MODEL,
        SFTConfig(str(folder), use_cpu=True, per_device_train_batch_size=BATCH, **settings, **quiet, **changes),
        train_dataset=Dataset.from_pandas(train := rows()[0], preserve_index=False),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if mode == "lora" else None,
        callbacks=[Clock()],
    )
    trainer.train()
    tokenizer = trainer.processing_class
    tokens_in_a_step = sum(len(answer_ids(tokenizer, each)) for each in train.completion) / STEPS
    network = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).float().eval()
    return tokens_in_a_step * (STEPS - 1) / (ends[-1] - ends[0]), val_loss(network, tokenizer)


def main(mode: str, seeds: int) -> None:
    silence_telemetry()
    arms = {"Raykiln": (ours, {}), "TRL": (trl, {})}
    arms |= {"TRL, no recomputation": (trl, {"gradient_checkpointing": False})} if mode == "lora" else {}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in arms}
    for seed in range(seeds):
        for name, (train, changes) in arms.items():
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with fresh, tempfile.TemporaryDirectory() as scratch:
                found[name].append(fresh.submit(train, mode, seed, Path(scratch), **changes).result())
            print(
                f"seed {seed}, {name}: {found[name][-1][0]:.0f} scored tokens/s, loss {found[name][-1][1]:.3f}",
                flush=True,
            )
    for name, results in found.items():
        ratios = (own[0] / other[0] for own, other in zip(found["Raykiln"], results, strict=True))
        speeds, losses = zip(*results, strict=True)
        print(f"{name}: {spread(speeds, 0)} scored tokens/s; ours is {spread(ratios)} times; loss {spread(losses, 3)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3)
