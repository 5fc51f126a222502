# AdamW with ratios set from the sharpness at the end of the base warm-up.
kind: llm.pretrain
experiment: optimiser-study
data: {files: ["books/*.txt"], tokenizer: "bpe:2048", eval_tokens: 65_536}
model: {family: llama, layers: 3, heads: 3, width: 96, context: 64}
optimizer: {blockwise: auto}
train: {steps: 600, batch: 32, eval_every: 50, compile: true, log_every: 10}
tune: {space: {optimizer.lr: "grid(2.5e-4, 5e-4, 1e-3)"}}
