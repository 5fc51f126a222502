"""Whether an answer is right."""

import re
import unicodedata
from collections.abc import Sequence

_ARTICLES = ("a", "an", "the")
_NUMBER_OR_CHARACTER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)+|(?<!\w)-\d+|.", re.DOTALL)


def normalized(text: str, for_punctuation: str = "") -> str:
    """As SQuAD compares answers: without case, punctuation or articles. Here 1.5 is not 15, nor -3 the same as 3."""
    parts = _NUMBER_OR_CHARACTER.findall(text := unicodedata.normalize("NFKC", text).casefold())
    words = "".join(for_punctuation if _is_punctuation(each) else each for each in parts).split()
    # An answer such as "A" or "?" would otherwise equal any empty one.
    return " ".join([word for word in words if word not in _ARTICLES] or words or text.split())


def _is_punctuation(part: str) -> bool:
    return len(part) == 1 and (unicodedata.category(part).startswith("P") or part in "$`")


def is_exact(prediction: str, answers: Sequence[str]) -> bool:
    return normalized(prediction) in map(normalized, answers)


def contains(text: str, answers: Sequence[str]) -> bool:
    """Whether an answer is in the text, and not just as a part of a longer word or number."""
    # Punctuation may join one word, as in 1,500, or part two, as in Ingrid's.
    for mark in ("", " "):
        wanted = "|".join(re.escape(normalized(each, mark)) for each in answers)
        if re.search(rf"(?<![a-z\d.-])(?:{wanted})(?![a-z\d.])", normalized(text, mark)):
            return True
    return False
