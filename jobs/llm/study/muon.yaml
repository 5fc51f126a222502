# Muon with one rate.
kind: llm.pretrain
experiment: optimiser-study
data: {files: ["books/*.txt"], tokenizer: "bpe:2048", eval_tokens: 65_536}
model: {family: llama, layers: 3, heads: 3, width: 96, context: 64}
optimizer: {name: muon, blockwise: false}
train: {steps: 600, batch: 32, eval_every: 50, compile: true, log_every: 10}
tune: {space: {optimizer.lr: "grid(6e-3, 1.2e-2, 2.4e-2)"}}
