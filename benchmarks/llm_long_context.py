"""Measure `llm.long-context` on facts hidden in novels.

    python benchmarks/llm_long_context.py quality openai-community/gpt2
    python benchmarks/llm_long_context.py quality HuggingFaceTB/SmolLM2-135M-Instruct window=512 --documents 1
    python benchmarks/llm_long_context.py memory distilbert/distilgpt2
    python benchmarks/llm_long_context.py time distilbert/distilgpt2 window=512

Words such as `window=512` change the job. The novels are the .txt files in $RAYKILN_TEST_DATA/text.
"""

import argparse
import functools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from seeds import JOBS, spread

import raykiln

JOB = JOBS / "llm/long-context.yaml"
TEXT = Path(os.environ.get("RAYKILN_TEST_DATA", Path(__file__).parents[2] / "shared/data")) / "text"
PLACES = ("garden", "cellar", "tower", "library", "stable", "chapel", "kitchen", "attic", "mill", "orchard")
NAMES = ("Ingrid", "Mateo", "Yusuf", "Priya", "Hiroshi", "Amara", "Dmitri", "Kwame", "Signe", "Rafael")
CITIES = ("Nairobi", "Osaka", "Toronto", "Lima", "Helsinki", "Jakarta", "Adelaide", "Tbilisi", "Bogota", "Hanoi")
METRICS = ("answer_loss", "exact_match", "contains_answer", "passage_recall")


def facts(draw: random.Random) -> list[tuple[str, str, str]]:
    """Each with its question and answer. The two keys are each other's decoys, and the last question is reworded."""
    first, second, third, fourth = draw.sample(PLACES, 4)
    keys = {place: str(draw.randrange(10_000, 100_000)) for place in (first, second)}
    name, city = draw.choice(NAMES), draw.choice(CITIES)
    return [
        *(
            (f"The pass key of the {at} is {key}.", f"What is the pass key of the {at}?", key)
            for at, key in keys.items()
        ),
        (f"The keeper of the {third} is called {name}.", f"What is the keeper of the {third} called?", name),
        (
            f"The clock in the {fourth} was made in {city}.",
            f"Which city does the {fourth}'s timepiece come from?",
            city,
        ),
    ]


def hide_facts(draw: random.Random, tokenizer, tokens: int) -> list[dict[str, str]]:
    """One stretch of a novel of at least so many tokens, with each fact after a random sentence."""
    book = " ".join(draw.choice(sorted(TEXT.glob("*.txt"))).read_text(encoding="utf-8").split())
    start = book.index(". ", draw.randrange(len(book) // 20, len(book) // 2)) + 2
    text = book[start : start + 8 * tokens]
    text = text[: tokenizer(text, return_offsets_mapping=True, verbose=False).offset_mapping[tokens][1]]
    hidden = facts(draw)
    ends = draw.choices([each.end() for each in re.finditer(r"(?<=[a-z]{4})[.?!;] ", text)], k=len(hidden))
    for end, (fact, _, _) in sorted(zip(ends, hidden, strict=True), reverse=True):
        text = f"{text[:end]}{fact} {text[end:]}"
    return [{"document": text, "question": question, "answer": answer} for _, question, answer in hidden]


def write_questions(
    file: Path, options, seed: int, windows: int, documents: int = 1, questions: int | None = None
) -> None:
    from transformers import AutoConfig, AutoTokenizer

    given = dict(each.split("=", 1) for each in options.overrides)
    window = int(given.get("window") or AutoConfig.from_pretrained(options.base).max_position_embeddings)
    draw, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(options.base)
    rows = [row for _ in range(documents) for row in hide_facts(draw, tokenizer, windows * window)[:questions]]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def run(options, file: Path) -> raykiln.Run:
    overrides = [f"base={options.base}", f"data.files={file}", *options.overrides]
    return raykiln.run(JOB, overrides, local=True).raise_if_failed()


def quality(options, folder: Path) -> None:
    results = []
    for seed in range(options.seeds):
        write_questions(file := folder / f"{seed}.jsonl", options, seed, options.windows, options.documents)
        results.append({"parallelcomp": (result := run(options, file).result), **result["baselines"]})
        losses = ", ".join(f"{arm} {scores['answer_loss']:.2f}" for arm, scores in results[-1].items())
        print(f"seed {seed}: {losses}", flush=True)
    print(f"{result['questions']} questions a seed\n\n| | {' | '.join(METRICS)} |\n|{'---|' * (len(METRICS) + 1)}")
    for arm in results[0]:
        print(f"| {arm} | {' | '.join(spread(each[arm][name] for each in results) for name in METRICS)} |")
    ratios = (each["parallelcomp"]["answer_loss"] / each["truncation"]["answer_loss"] for each in results)
    print(f"\nanswer_loss as a share of truncation's: {spread(ratios)}")


def at_two_lengths(options, folder: Path) -> list[dict]:
    """A whole run with one question, each length in a fresh process."""
    found = []
    for windows in (options.windows, 10 * options.windows):
        write_questions(file := folder / f"{windows}.jsonl", options, 0, windows, questions=1)
        command = [sys.executable, __file__, "one", options.base, *options.overrides, "--file", str(file)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        found.append({"windows": windows, **json.loads(output.splitlines()[-1])})
    return found


def one(options, folder: Path) -> None:
    result = run(options, options.file).result
    status = Path("/proc/self/status").read_text()  # getrusage's peak would include the parent's at the fork.
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 2**10
    print(json.dumps(result | {"peak_mib": peak}))


def memory(options, folder: Path) -> None:
    short, long = at_two_lengths(options, folder)
    for each in (short, long):
        print(f"{each['windows']} windows: peak {each['peak_mib']:,.0f} MiB, cache {each['cache_mib']:.0f} MiB")
    print(f"The peak grows by {long['peak_mib'] / short['peak_mib'] - 1:.1%}.")


def timing(options, folder: Path) -> None:
    """One question to a model that is loaded already, so that only the reading is timed."""
    model, seconds = None, {}
    for windows in (options.windows * times for times in (1, 3, 10)):
        write_questions(file := folder / f"{windows}.jsonl", options, 0, windows, questions=1)
        if model is None:
            model = raykiln.load_model(run(options, file))
            raykiln.predict(model, file)
        seconds[windows] = min(timeit.repeat(functools.partial(raykiln.predict, model, file), number=1, repeat=2))
        print(f"{windows} windows: {seconds[windows]:.1f} s, {seconds[windows] / windows:.2f} s for each", flush=True)
    print(f"Ten times the length takes {seconds[max(seconds)] / seconds[min(seconds)]:.1f} times as long.")


def main() -> None:
    commands = {"quality": quality, "memory": memory, "time": timing, "one": one}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("base")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--documents", type=int, default=2, help="for each seed; each has four questions")
    parser.add_argument("--windows", type=int, default=4, help="the documents' length")
    parser.add_argument("--file", type=Path, help="the questions of `one`, which `memory` calls")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands[options.command](options, Path(folder))


if __name__ == "__main__":
    main()
