"""`llm.plugin`: a small model that steers a frozen language model through its logits."""
