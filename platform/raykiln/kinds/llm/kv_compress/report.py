"""What the report of an `llm.kv-compress` run says."""

import math
from collections.abc import Mapping
from typing import Any

from raykiln.sdk import Chart, Report, RunFolder, Table

DETAILS_FILE = "details.json"

_FEW_SCORED_TOKENS = 1000


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    details, baselines = run.artifacts.read_json(DETAILS_FILE), result["baselines"]
    share = result["cache_bytes"] / result["cache_bytes_16_bit"]
    memory = [
        {"held": f"A 16-bit cache of {result['cache_tokens']:,} tokens", "MiB": result["cache_bytes_16_bit"] / 2**20},
        {"held": "The compressed cache of the same", "MiB": result["cache_bytes"] / 2**20},
        {"held": "The predictors, once for all sequences", "MiB": result["predictor_bytes"] / 2**20},
    ]

    def repaid_after(bits: float) -> int:
        return math.ceil(8 * result["predictor_bytes"] / (bits * details["values_per_token"]))

    repaid = (
        f"The predictors repay themselves after {repaid_after(16 - result['bits_per_value']):,} compressed tokens "
        f"against 16 bits, and after {repaid_after(1):,} against one more bit, over all the sequences in memory."
    )
    warnings = []
    if layers := details["unexplained_layers"]:
        warnings.append(
            f"The keys of the layers {', '.join(map(str, layers))} change with the position in a way that is no known "
            "rotation. They are compressed as they are, which the predictors do less well. The scores include that."
        )
    if details["scored_tokens"] < _FEW_SCORED_TOKENS:
        warnings.append(f"Only {details['scored_tokens']:,} tokens were scored. Raise eval_tokens, or add text.")
    return Report(
        f"At {result['bits_per_value']:.2f} bits a value, the next token's KL divergence from the exact cache "
        f"is {result['kl']:.2g} nats, against {baselines['mean_subtracted']['kl']:.2g} with each channel's mean in "
        f"place of the predictors. At {result['cache_tokens']:,} tokens the cache takes {share:.0%} of a 16-bit one.",
        [
            Table("Memory", memory, f"Measured when the cache holds the most exact tokens. {repaid}"),
            Chart(
                "KL from the exact cache, along a window",
                details["kl_by_position"],
                x="position",
                y="nats",
                log_y=True,
            ),
            Chart(
                "The variance that the predictors explain",
                details["r2"],
                x="layer",
                y="R²",
                caption="On held-out text, from compressed inputs. The first layer's keys have only their mean.",
            ),
        ],
        warnings=warnings,
        assumptions=[
            "The model will meet text like this. For another language or for code, score a sample with raykiln eval.",
            "Longer sequences lose no more than these windows do. To test that, give raykiln eval more window_tokens.",
            "Memory matters more than speed: each new token rebuilds all the earlier ones.",
        ],
        references=("exact",),
        headlines=("kl", "perplexity", "bits_per_value"),
        undrawn=("kl", "perplexity", "bits_per_value"),
    )
