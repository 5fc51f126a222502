"""Every tokenizer is one of Hugging Face's `tokenizers`, so that one file describes it."""

import os
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from raykiln.errors import InputError
from raykiln.offline import silence_telemetry

END_OF_TEXT = "<|endoftext|>"

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def fixed_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a file or a hub id."""
    if name == "bytes":
        return _byte_tokenizer()
    path = name if os.path.isabs(name) else _download(name)
    try:
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # The library raises the bare class.
        advice = "Give a tokenizer.json of Hugging Face's `tokenizers`."
        raise InputError.at("data.tokenizer", f"{path} is not a tokenizer ({error}). {advice}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _download(hub_id: str) -> str:
    silence_telemetry()
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(hub_id, "tokenizer.json")
    except Exception as error:  # The hub's client lets through the errors of its HTTP library.
        raise InputError.at(
            "data.tokenizer",
            f"{hub_id} is no local file, and the hub gave no tokenizer.json for it ({type(error).__name__}). "
            "Check the name and the network. A private model needs `env: {secrets: [HF_TOKEN]}`.",
        ) from None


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


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE, as GPT-2's. On little text it may find fewer than `size` tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def vocab_size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def end_of_text(tokenizer: Tokenizer) -> int | None:
    ids = (tokenizer.token_to_id(token) for token in _USUAL_ENDS)
    return next((each for each in ids if each is not None), None)


def separator(tokenizer: Tokenizer) -> list[int]:
    """What goes between two documents: the end-of-text token, or a line break where there is none."""
    end = end_of_text(tokenizer)
    return [end] if end is not None else list(tokenizer.encode("\n", add_special_tokens=False).ids)


def unknown_characters(tokenizer: Tokenizer, text: str) -> str:
    """The characters of `text` that a character tokenizer would drop."""
    if not isinstance(tokenizer.decoder, decoders.Fuse):
        return ""
    return "".join(sorted(character for character in set(text) if tokenizer.token_to_id(character) is None))
