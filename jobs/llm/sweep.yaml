# Eight learning rates for a tiny two-worker job. ASHA stops those that fall behind.
kind: llm.pretrain
name: llm-sweep
resources: {workers: [1, 2]}
data: {files: ["stdlib:a*.py"], tokenizer: bytes}
model: {family: llama, layers: 2, heads: 2, width: 64, context: 64}
optimizer: {blockwise: false}
train: {steps: 270, batch: 16, eval_every: 10}
tune:
  space: {optimizer.lr: "loguniform(1e-4, 3e-2)"}
  trials: 8
  scheduler: asha
