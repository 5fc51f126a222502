"""The kind `llm.pretrain`: its settings, its plan and its training task."""
