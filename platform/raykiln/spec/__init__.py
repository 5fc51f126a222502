"""Job files: their types, overrides, error messages and JSON Schema."""
