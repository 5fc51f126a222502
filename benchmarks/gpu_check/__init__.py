"""Check Raykiln on one GPU, and time it beside its peers. docs/gpus.md describes it."""
