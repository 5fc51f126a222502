"""Made-up text with enough structure for a tiny model to learn."""

import random

_WORDS = [
    ["The", "A", "Every", "One"],
    ["old", "naïve", "quiet", "red", "clever"],
    ["kiln", "potter", "café", "river", "engine", "fox"],
    ["warms", "finds", "follows", "paints"],
    ["the clay", "a bridge", "its shadow", "two jugs", "the morning"],
]


def make_prose(sentences=1500, seed=0):
    rng = random.Random(seed)
    return "".join(f"{' '.join(map(rng.choice, _WORDS))} {rng.randrange(1000)}.\n" for _ in range(sentences))


def write_prose(path, **options):
    path.write_text(make_prose(**options), encoding="utf-8")
    return path
