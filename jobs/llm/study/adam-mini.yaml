# Adam-mini with one rate.
kind: llm.pretrain
experiment: optimiser-study
data: {files: ["books/*.txt"], tokenizer: "bpe:2048", eval_tokens: 65_536}
model: {family: llama, layers: 3, heads: 3, width: 96, context: 64}
optimizer: {name: adam-mini, blockwise: false}
train: {steps: 600, batch: 32, eval_every: 50, compile: true, log_every: 10}
tune: {space: {optimizer.lr: "grid(7.5e-4, 1.5e-3, 3e-3)"}}
