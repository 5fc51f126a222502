"""The kind `llm.finetune`: teach a model the answers to prompts."""
