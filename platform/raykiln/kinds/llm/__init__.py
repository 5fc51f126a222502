"""Language models: GPT-2 and LLaMA, pretrained with Blockwise LR."""
