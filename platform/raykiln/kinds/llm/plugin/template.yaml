# Runs as it is. `raykiln check FILE` prints the plan, and `raykiln schema llm.plugin` every key.
kind: llm.plugin
name: my-plugin
resources:
  workers: [1, 2]                  # a number, or [min, max]; each worker takes a GPU if the cluster has them
base: distilbert/distilgpt2        # stays frozen: a hub id, a folder, a run or models:/NAME@alias
data:
  files: ["example:orders.jsonl"]  # your rows: .jsonl, .csv, .tsv, .parquet or .xlsx
  prompt_field: prompt
  completion_field: completion
  template: "{prompt}\n{completion}"  # or chat, for the base's own template
plugin:
  layers: 1
  width: 64
train:
  epochs: 40                       # the most; it stops early by the validation loss
bleu:
  prompts: 100                     # validation prompts to answer; 0 leaves BLEU out
