"""Tiny models of other architectures, rows to tune them on, and the losses that `transformers` itself gives."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raykiln.kinds.llm.finetune.task import FinetuneTask
from raykiln.kinds.llm.pretrain.any_task import AnyTask
from raykiln.kinds.llm.toy import write_tiny_base
from support.distributed import train_all
from support.text import make_prose

CONFIGS = {
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 2.0},
    "falcon": {"num_kv_heads": 2, "new_decoder_architecture": True},
    "codegen": {"rotary_dim": 4},
    "qwen2_moe": {"shared_expert_intermediate_size": 16},
    "mamba": {"num_hidden_layers": 1, "state_size": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 6,
        "v_head_dim": 10,
    },
}


def tiny_base(root, model_type, **config):
    return write_tiny_base(root / model_type, model_type, **CONFIGS.get(model_type, {}) | config)


def in_bf16(folder):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def pairs(count, seed=0):
    """Of very different lengths, so that a mean of means would show."""
    words = make_prose(40 + 4 * count, seed).split()
    return [
        {
            "prompt": f"{index} {' '.join(words[index : index + 1 + index % 3])}:",
            "completion": f" {' '.join(words[3 * index :][: 1 + 3 * (index % 4)])}",
        }
        for index in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tuning_job(root, base):
    files = {
        "files": write_rows(root / "train.jsonl", pairs(10)),
        "val_files": write_rows(root / "val.jsonl", pairs(3, 1)),
    }
    return {
        "kind": "llm.finetune",
        "model": {"init_from": base},
        "data": files,
        "lora": {"rank": 2},
        "optimizer": {"lr": 3e-3, "warmup_steps": 1},
        "train": {"steps": 4, "batch": 4, "precision": "fp32", "samples": 0, "eval_every": 4},
        "checkpoint": {"every": 2},
    }


def summed_loss(network, tokenizer, row):
    """And the number of scored tokens, for one row on its own."""
    prompt = tokenizer(row["prompt"]).input_ids
    answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    loss = network(input_ids=torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    return loss * len(answer), len(answer)


def mean_loss(network, folder, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sums, counts = zip(*(summed_loss(network, tokenizer, row) for row in rows), strict=True)
    return sum(sums) / sum(counts)


def loss_of(folder, rows):
    with torch.no_grad():
        return mean_loss(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder, rows).item()


def task_of(attempt, world):
    """Pretraining's sample is slow under ZeRO-3."""
    if attempt.job.kind == "llm.finetune":
        return FinetuneTask(attempt, world)
    task = AnyTask(attempt, world)
    task.sample = lambda forward, step: {}
    return task


def train_in_turn(world, cases):
    for job, folder, data, earlier in cases:
        checkpoint = min(earlier.checkpoints.committed(), key=lambda each: each.step) if earlier else None
        assert train_all(world, task_of, [(job, folder, data, checkpoint)]) == [None]
