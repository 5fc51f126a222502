# The OpenWebText recipe of Wang et al. (2025) for LLaMA 0.25B, on 8 GPUs. The shape, the lengths and the ratios are
# those of the authors' code. The batch and the base rate are not in it, so check them against the paper.
kind: llm.pretrain
resources: {workers: 8, gpus_per_worker: 1}
data: {dataset: Skylion007/openwebtext, tokenizer: openai-community/gpt2, val_fraction: 0.0005}
model: {preset: llama-0.25b}
optimizer: {lr: 8e-4, blockwise: true, warmup_steps: 1000}
train: {steps: 50_000, batch: 480, log_every: 10, eval_every: 1000}
