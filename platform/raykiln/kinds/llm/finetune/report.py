"""What the report of an `llm.finetune` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.sdk import Excerpt, Report, RunFolder

ANSWERS_FILE = "answers.json"
_HEADINGS = {"prompt": "Prompt", "before": "Before", "after": "After", "wanted": "The row's own answer"}
_MOST_CHARACTERS = 1500


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    plan, loss, before = run.record().plan, result["val_loss"], result["baselines"]["base"]["val_loss"]
    rows = run.artifacts.read_json(ANSWERS_FILE) or []
    answers = [
        Excerpt(f"Answers before and after, {number} of {len(rows)}", "\n\n".join(map(_section, row.items())))
        for number, row in enumerate(rows, 1)
    ]
    advice = "Later steps were worse on the held-out rows, so fewer epochs or more rows would serve as well."
    return Report(
        f"Training {plan['trained_parameters']:,} parameters on {plan['train_rows']:,} rows took the loss on "
        f"{plan['val_rows']:,} held-out rows from {before:.4g} to {loss:.4g} nats for each token of an answer.",
        answers,
        warnings=[f"The model is that of step {result['best_step']}. {advice}"] * (result["best_step"] < plan["steps"]),
        assumptions=[
            "New prompts are like the held-out ones.",
            "The model's skill at other tasks was not measured, and fine-tuning can lessen it.",
        ],
    )


def _section(cell: tuple[str, str]) -> str:
    name, text = cell[0], cell[1].strip()
    return f"{_HEADINGS[name]}:\n{'…' * (len(text) > _MOST_CHARACTERS)}{text[-_MOST_CHARACTERS:] or '(nothing)'}"
