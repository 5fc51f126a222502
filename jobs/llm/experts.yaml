# A small mixture of experts, from scratch. model.config takes the keys of any causal model of transformers.
kind: llm.pretrain
resources: {workers: [1, 2]}
data: {files: "stdlib:*.py", tokenizer: "bpe:2048", val_fraction: 0.02}
model:
  context: 128
  config:
    model_type: mixtral
    hidden_size: 128
    intermediate_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    num_local_experts: 4
    num_experts_per_tok: 2
train: {steps: 300, batch: 24}
