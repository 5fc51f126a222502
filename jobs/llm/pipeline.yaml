# Pretrain a small LLaMA, fine-tune it, compress its cache, and score the result on other text.
# Change one job, and only it and those after it run again: raykiln run THIS_FILE finetune.optimizer.lr=1e-3
resources: {workers: [1, 2]}
jobs:
  pretrain:
    kind: llm.pretrain
    data: {files: "stdlib:[a-s]*.py", tokenizer: "bpe:2048", val_fraction: 0.02}
    model: {family: llama, layers: 4, heads: 4, width: 128, context: 512}
    train: {steps: 400, batch: 6}
  finetune:
    kind: llm.finetune
    model: {init_from: pretrain}
    data: {files: "example:orders.jsonl", template: "Q: {prompt}\nA: {completion}"}
    train: {epochs: 2, batch: 8}
  compress:
    kind: llm.kv-compress
    base: finetune
    data: {files: "stdlib:a*.py", val_fraction: 0.2}
    bits: 2
  evaluate:
    kind: evaluate
    model: compress
    data: {files: "example:logbook.jsonl"}
    options: {text_field: document}
