"""Token ids that were made elsewhere, in .npy or raw .bin files."""

from collections.abc import Iterator

import numpy as np

from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source

_CHUNK_TOKENS = 1 << 22
_LARGEST_USUAL_VOCAB = 1 << 24
# llm.c and modded-nanogpt put 256 int32 in front of the ids. The first is one of these.
_HEADER_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024


def open_token_file(source: Source, data: DataSettings, vocab: int | None) -> np.ndarray:
    """The file's ids as one flat array, each checked against the vocabulary."""
    ids = _open_npy(source) if source.suffix == ".npy" else _open_bin(source, data, vocab)
    if not len(ids):
        raise source.error("holds no ids. Leave it out.")
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= (vocab or _LARGEST_USUAL_VOCAB):
        advice = "Check data.token_dtype, and data.tokenizer or data.vocab_size."
        limit = f"a vocabulary of {vocab:,}" if vocab else "any usual vocabulary"
        raise source.error(f"holds the id {low if low < 0 else high:,}, outside {limit}. {advice}")
    return ids


def _open_npy(source: Source) -> np.ndarray:
    try:
        ids: np.ndarray = np.load(source.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise source.error("is not a NumPy array of integers. Write it with numpy.save.") from None
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
        raise source.error("does not hold integers. Save the ids with an integer dtype.")
    return ids.reshape(-1)


def _open_bin(source: Source, data: DataSettings, vocab: int | None) -> np.ndarray:
    with source.open() as file:
        from_header = _HEADER_DTYPES.get(int.from_bytes(file.read(4), "little"))
    usual = "uint32" if vocab and vocab > 1 << 16 else "uint16"
    dtype = np.dtype(from_header or (usual if data.token_dtype == "auto" else data.token_dtype))
    offset = _HEADER_BYTES if from_header else 0
    size = source.path.stat().st_size - offset
    if size <= 0 or size % dtype.itemsize:
        raise source.error(f"has {size:,} bytes, which is no whole number of {dtype} ids. Set data.token_dtype.")
    ids = np.memmap(source.path, dtype, mode="r", offset=offset)
    head = ids[:4096]
    # Wider ids read as narrow ones are all in range, but every second one is a high half: zero, or nearly.
    if data.token_dtype == "auto" and not from_header and len(head) > 64 and head[1::2].max() < 4 <= head.max():
        raise source.error(f"looks like ids wider than {dtype}. Set data.token_dtype, such as to uint32 or int64.")
    return ids


def id_chunks(arrays: list[np.ndarray], start: int, end: int) -> Iterator[np.ndarray]:
    """Ids `start` to `end` of the arrays laid end to end."""
    for ids in arrays:
        part = ids[max(0, start) : max(0, end)]
        yield from (part[first : first + _CHUNK_TOKENS] for first in range(0, len(part), _CHUNK_TOKENS))
        start, end = start - len(ids), end - len(ids)
