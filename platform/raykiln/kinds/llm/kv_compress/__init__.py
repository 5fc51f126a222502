"""`llm.kv-compress`: a key-value cache of a few bits a value, by AQUA-KV."""
