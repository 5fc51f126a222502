# SmolLM2 learns to write a café's orders as tickets, and none of its weights changes.
kind: llm.plugin
name: plugin
resources:
  workers: [1, 2]
base: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  files: ["example:orders.jsonl"]
  template: chat
  val_fraction: 0.2
train:
  epochs: 80
  weight_decay: [0.1, 0.3, 1]
