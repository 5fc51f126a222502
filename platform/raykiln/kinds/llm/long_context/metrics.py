"""Whether an answer is right."""

import re
import unicodedata
from collections.abc import Sequence

_ARTICLES = ("a", "an", "the")
_NUMBER_OR_CHARACTER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)+|(?<!\w)-\d+|.", re.DOTALL)


def normalized(text: str) -> str:
    """As SQuAD compares answers: without case, punctuation or articles. Here 1.5 is not 15, nor -3 the same as 3."""
    parts = _NUMBER_OR_CHARACTER.findall(text := unicodedata.normalize("NFKC", text).casefold())
    words = "".join(each for each in parts if len(each) > 1 or not _is_punctuation(each)).split()
    # An answer such as "A" or "?" would otherwise equal any empty one.
    return " ".join([word for word in words if word not in _ARTICLES] or words or text.split())


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") or character in "$`"


def is_exact(prediction: str, answers: Sequence[str]) -> bool:
    return normalized(prediction) in map(normalized, answers)


def contains(text: str, answers: Sequence[str]) -> bool:
    """Whether an answer is in the text, and not just as a part of a longer word or number."""
    text = normalized(text)
    return any(re.search(rf"(?<![a-z\d.]){re.escape(normalized(each))}(?![a-z\d.])", text) for each in answers)
