"""What the report of an `llm.plugin` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.sdk import Excerpt, Report, RunFolder, Table

ANSWERS_FILE, CANDIDATES_FILE = "answers.json", "candidates.json"
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 5, 600


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    losses = {name: scores["val_loss"] for name, scores in result["baselines"].items()}
    summary = f"With a plugin of {result['parameters']:,} parameters, the loss on held-out answers is "
    summary += f"{result['val_loss']:.3g} nats per token."
    if "base" in losses:
        summary += f" The base alone has {losses['base']:.3g}."
    if "bias" in losses:
        summary += f" A bias for each token, which reads no context, brings it to {losses['bias']:.3g}."
    warnings = ["The plugin was still improving in its last epochs. Raise train.epochs."] * result["still_improving"]
    if not result["best_epoch"]:
        warnings.append("No epoch improved on the base, so the plugin changes nothing. Add rows, or lower train.lr.")
    answers = run.artifacts.read_json(ANSWERS_FILE) if "bleu" in result else []
    candidates = Table(
        "What was tried",
        run.artifacts.read_json(CANDIDATES_FILE),
        "Each model's first row is the one that is scored. A mixture's epochs follow those of its small model.",
    )
    return Report(
        summary,
        [*(_excerpt(number, each) for number, each in enumerate(answers[:_SHOWN_ANSWERS], start=1)), candidates],
        warnings=warnings,
        assumptions=[
            "New prompts are like the validation prompts. On others, the plugin still favours its training words.",
            "The validation rows also chose each model's epoch and settings, so all scores are a little optimistic.",
        ],
        better={"bleu": "max"},
    )


def _excerpt(number: int, row: Mapping[str, Any]) -> Excerpt:
    texts = {"Prompt": row["prompt"], "Reference": row["references"][0], "Base": row.get("base")}
    texts["Plugin"] = row["plugin"]
    lines = (f"{label}: {_shortened(text)}" for label, text in texts.items() if text is not None)
    return Excerpt(f"Validation prompt {number}", "\n\n".join(lines))


def _shortened(text: str) -> str:
    text, half = text.strip() or "(nothing)", _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
