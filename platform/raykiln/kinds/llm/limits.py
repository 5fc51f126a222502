"""The largest sizes that are taken. Each lies far above any model that has been published."""

LARGEST = {
    "layers": 4096,
    "heads": 4096,
    "kv_heads": 4096,
    "width": 131_072,
    "ffn": 1_000_000,
    "context": 20_000_000,
    "vocab": 20_000_000,
}
"""By the field of a shape."""
MOST_PARAMETERS = 2 * 10**12
MOST_BPE_TOKENS = 2_000_000
MOST_NEW_TOKENS = 1_000_000
MOST_PROBES = 10_000
