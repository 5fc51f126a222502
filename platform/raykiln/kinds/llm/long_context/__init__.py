"""The kind `llm.long-context`: answers about documents that are longer than a model's window, by ParallelComp."""
