# The long warm-up for twice the steps: a harder baseline than adamw-double.
kind: llm.pretrain
experiment: optimiser-study
data: {files: ["books/*.txt"], tokenizer: "bpe:2048", eval_tokens: 65_536}
model: {family: llama, layers: 3, heads: 3, width: 96, context: 64}
optimizer: {blockwise: false, warmup_steps: 240}
train: {steps: 1200, batch: 32, eval_every: 50, compile: true, log_every: 10}
tune: {space: {optimizer.lr: "grid(1.5e-3, 3e-3, 6e-3)"}}
