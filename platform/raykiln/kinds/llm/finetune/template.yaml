# Runs as it is. `raykiln check --deep FILE` counts the rows, and `raykiln schema llm.finetune` lists every key.
kind: llm.finetune
name: my-finetune
resources:
  workers: 1               # a number, or [min, max]; each worker takes a GPU if the cluster has them
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct   # or a folder, a run, models:/NAME@alias
data:
  files: example:orders.jsonl   # yours: rows with prompt and completion, or with messages
  template: chat           # or plain text, such as "Q: {prompt}\nA: {completion}"
lora:                      # lora: null trains every weight
  rank: 16
train:
  epochs: 2
  batch: 8                 # rows in a step, over all workers
