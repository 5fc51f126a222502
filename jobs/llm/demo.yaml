# What `make demo` runs: a small LLaMA on the source of Python's standard library.
kind: llm.pretrain
name: demo
resources: {workers: [1, 2]}
data: {files: ["stdlib:*.py"], tokenizer: "bpe:2048", val_fraction: 0.02}
model: {family: llama, layers: 4, heads: 4, width: 128, context: 128}
optimizer: {lr: 5e-4, blockwise: true}
train: {steps: 400, batch: 24, zero: 2}
