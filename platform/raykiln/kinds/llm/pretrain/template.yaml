# Runs as it is. `raykiln check FILE` prints the plan, and `raykiln schema llm.pretrain` every key.
kind: llm.pretrain
name: my-llm
resources:
  workers: [1, 2]          # a number, or [min, max]; each worker takes a GPU if the cluster has them
data:
  files: ["stdlib:*.py"]   # Python's own source. For your text: ["books/*.txt"], .jsonl, .csv or .parquet
  tokenizer: bpe:2048      # trained on the text; or bytes, chars, a hub id, a tokenizer.json
  val_fraction: 0.02       # the end of the text is held out
model:
  family: llama            # or gpt2; or replace this section with {preset: llama-0.25b}
  layers: 4
  heads: 4
  width: 128
  context: 128
optimizer:
  name: adamw              # or adam-mini, muon
  lr: 5e-4                 # the base rate; under Blockwise LR the embeddings peak at 10 times this
  blockwise: true          # or false, auto, or ratios such as {emb: 8}
train:
  steps: 300
  batch: 24                # windows in a step, over all workers
  zero: auto               # the DeepSpeed ZeRO stage, 0 to 3; auto is the fastest that fits
checkpoint:
  every: 10m               # or a number of steps
