# The recipe that won the optimiser study (docs/benchmarks.md): Muon with block ratios, at the study's size.
# For another size, tune the rate again: raykiln tune jobs/llm/fastest.yaml 'optimizer.lr=grid(7.5e-4,1.5e-3,3e-3)'
kind: llm.pretrain
name: fastest
data: {files: ["books/*.txt"], tokenizer: "bpe:2048", eval_tokens: 65_536}
model: {family: llama, layers: 3, heads: 3, width: 96, context: 64}
optimizer: {name: muon, lr: 1.5e-3, blockwise: {emb: 10, qk: 8, ffn: 6, vo: 4}}
train: {steps: 600, batch: 32}
