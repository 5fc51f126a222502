"""Tokenizers, and their start and end tokens. Each is one of Hugging Face's `tokenizers`, so one file describes it."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.conventions import HUB_FILES, TOKENIZER_FILE, Conventions, as_ids, convention_files
from raykiln.storage.cache import cached
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store

END_OF_TEXT = "<|endoftext|>"

LARGEST_LOSS = 0.1
"""With more of the characters lost, bits per byte are not given."""

_NOTICEABLE_LOSS = 0.005
_COMPARED_CHARACTERS = 1 << 19
_LONGEST_WORD_BYTES = 256
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
"""For a tokenizer.json that comes alone, and so does not say which token is the end."""


def fixed_tokenizer(name: str, cache: Store | None = None) -> tuple[Tokenizer, Conventions]:
    """`bytes`, a file or a hub id, and what the files beside a tokenizer.json say."""
    if name == "bytes":
        return _byte_tokenizer(), Conventions()
    folder = Store(Path(name).parent) if os.path.isabs(name) else _hub_files(name, cache)
    path = Path(name) if os.path.isabs(name) else folder.path(TOKENIZER_FILE)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises the bare class.
        advice = "Give a tokenizer.json of Hugging Face's `tokenizers`."
        raise InputError.at("data.tokenizer", f"{path} is not a tokenizer ({error}). {advice}") from None
    try:
        conventions = Conventions.read(folder) if path.name == TOKENIZER_FILE else Conventions()
    except InputError as error:
        raise InputError.at("data.tokenizer", str(error)) from None
    return made_ready(tokenizer, conventions), conventions


def made_ready(tokenizer: Tokenizer, conventions: Conventions) -> Tokenizer:
    """With no limit on length, and with the special tokens that only the files beside it name."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = conventions.tokenizer.get("added_tokens_decoder") or {}
    tokens = {each["content"]: each for _, each in sorted(listed.items(), key=lambda item: int(item[0]))}
    for text in conventions.special_tokens().values():
        if tokenizer.token_to_id(text) is not None:
            tokens.setdefault(text, {"special": True})
    for text, flags in tokens.items():
        if text not in known:
            tokenizer.add_tokens([AddedToken(text, **{key: flags[key] for key in _TOKEN_FLAGS if key in flags})])
    return tokenizer


def _hub_files(hub_id: str, cache: Store | None) -> Store:
    repo = HubRepo.at(hub_id, "model", "data.tokenizer")

    def download() -> Store:
        folder = repo.require(TOKENIZER_FILE, "Give a model that has one, or the path of a tokenizer.json.")
        for name in HUB_FILES:
            repo.fetch_extra(name)
        return folder

    def keep(store: Store) -> None:
        store.copy_from(folder := download(), [TOKENIZER_FILE, *convention_files(folder)])

    return cached(cache / "tokenizers", repo.cache_key, keep) if cache else download()


def _byte_tokenizer() -> Tokenizer:
    # ByteLevel spells a visible Latin-1 byte as itself, and the others as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    characters = {"\n"}
    for text in texts:
        characters.update(text)
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(sorted(characters))}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def train_bpe(texts: Iterable[str], size: int, *, whole_words: bool = False) -> Tokenizer:
    """Byte-level BPE, as GPT-2's. On little text it may find fewer than `size` tokens."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # The trainer's time grows with the square of a word's length, and text without spaces is one long word.
    cut_words = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(_LONGEST_WORD_BYTES)])
    tokenizer.pre_tokenizer = words if whole_words else cut_words
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = words
    return tokenizer


def vocab_size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def lost_share(tokenizer: Tokenizer, texts: Iterable[str]) -> float:
    """The share of the first characters that do not come back from their ids, such as capitals or unknown words."""
    lost = total = 0
    for text in texts:
        back = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)
        lost, total = lost + (Counter(text.strip()) - Counter(back)).total(), total + len(text)
        if total >= _COMPARED_CHARACTERS:
            break
    return lost / max(1, total)


def loss_notes(lost: float, metric: str) -> list[str]:
    """A model pays nothing for what its tokenizer throws away."""
    effect = "is not given" if lost > LARGEST_LOSS else "is too low"
    note = f"The tokenizer loses {lost:.0%} of the text's characters, so {metric} {effect}."
    return [note] if lost > _NOTICEABLE_LOSS else []


def unknown_characters(tokenizer: Tokenizer, text: str) -> str:
    """The characters of `text` that a character tokenizer would drop."""
    if not isinstance(tokenizer.decoder, decoders.Fuse):
        return ""
    return "".join(sorted(character for character in set(text) if tokenizer.token_to_id(character) is None))


@dataclass(frozen=True)
class Boundaries:
    end: list[int]
    """The end-of-text token, or a line break where there is none."""
    start: tuple[int, ...] = ()
    """What the tokenizer puts before any text."""
    start_text: str = ""
    end_text: str = ""
    """A chat template spells these out itself, and they must not come twice."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, conventions: Conventions) -> "Boundaries":
        end, start = end_of_text(tokenizer, conventions), start_tokens(tokenizer)
        return cls(
            list(tokenizer.encode("\n", add_special_tokens=False).ids) if end is None else [end],
            start,
            "".join(tokenizer.id_to_token(each) or "" for each in start),
            (tokenizer.id_to_token(end) or "") if end is not None and conventions.chat_template else "",
        )

    def before(self, text: str, previous: str | None = None) -> list[int]:
        """What goes before a document that begins with `text`, after one that ended with `previous`."""
        ended = previous is None or (self.end_text and previous.rstrip().endswith(self.end_text))
        end = [] if ended or list(self.start) == self.end else self.end
        return [*end, *(() if text.startswith(self.start_text) else self.start)]


def start_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Those that its post-processor puts first."""
    probe = tokenizer.encode(tokenizer.id_to_token(vocab_size(tokenizer) - 1))
    return tuple(probe.ids[: probe.sequence_ids.index(0)]) if 0 in probe.sequence_ids else ()


def end_of_text(tokenizer: Tokenizer, conventions: Conventions) -> int | None:
    named = conventions.special_tokens().get("eos_token")
    candidates = [
        tokenizer.token_to_id(named) if named else None,
        *as_ids(conventions.ids.get("eos_token_id")),
        *conventions.model_ids("eos_token_id"),
        *map(tokenizer.token_to_id, _USUAL_ENDS),
    ]
    return first_known(tokenizer, candidates)


def first_known(tokenizer: Tokenizer, ids: list[int] | list[int | None]) -> int | None:
    """A config.json may keep its family's usual ids, which a smaller vocabulary does not reach."""
    size = vocab_size(tokenizer)
    return next((each for each in ids if each is not None and 0 <= each < size), None)


def read_tokenizer(store: Store, conventions: Conventions) -> Tokenizer | None:
    if not store.exists(TOKENIZER_FILE):
        return None
    try:
        tokenizer = Tokenizer.from_buffer(store.read(TOKENIZER_FILE))
    except ValueError:
        raise InputError(f"{store / TOKENIZER_FILE} is damaged. Restore it from a copy.") from None
    return made_ready(tokenizer, conventions)
