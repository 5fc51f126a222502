"""BLEU over distinct prompts, each with all its rows as references."""

import hashlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU

from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.plugin.settings import BleuTokenizer
from raykiln.kinds.llm.plugin.vocabulary import Row


class Question(NamedTuple):
    prompt: tuple[int, ...]
    references: list[str]


def questions_in(rows: Iterable[Row], coder: Coder, most: int) -> list[Question]:
    """Chosen by a hash of the prompt, so they are a fair sample of a sorted file, and the same in any order of rows."""
    answers: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for row in rows:
        ids, start = row.ids.tolist(), row.answer_start
        answers[tuple(ids[:start])].append([each for each in ids[start:] if each not in coder.ends])
    chosen = heapq.nsmallest(most, answers, key=lambda prompt: hashlib.sha256(repr(prompt).encode()).digest())
    return [Question(prompt, [coder.decode(each) for each in answers[prompt]]) for prompt in chosen]


def bleu(answers: Sequence[str], questions: Sequence[Question], tokenize: BleuTokenizer) -> float:
    """From 0 to 100. Where no answer has four words it counts the shorter n-grams, and would else always be 0."""
    references = list(itertools.zip_longest(*(each.references for each in questions)))
    return float(BLEU(tokenize=tokenize, effective_order=True, force=True).corpus_score(answers, references).score)
