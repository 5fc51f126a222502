# The MiniPile recipe of Wang et al. (2025) for LLaMA 0.25B, on 8 GPUs. The shape, the lengths and the ratios are
# those of the authors' code. Its batch of 300 is rounded up to a multiple of 8. Check the base rate against the paper.
kind: llm.pretrain
resources: {workers: 8, gpus_per_worker: 1}
data: {dataset: JeanKaddour/minipile, tokenizer: openai-community/gpt2, val_fraction: 0.002}
model: {preset: llama-0.25b, context: 512}
optimizer: {lr: 7.5e-4, blockwise: true, warmup_steps: 600}
train: {steps: 30_000, batch: 304, log_every: 10, eval_every: 1000}
