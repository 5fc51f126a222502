"""Tell the Unicode encoding of a file from its first bytes."""

import codecs

# The UTF-32 marks come first, as the little-endian one starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def sniff_encoding(head: bytes, default: str = "utf-8") -> str:
    """The codec that a byte-order mark, or the zero bytes of unmarked UTF-16, point to."""
    for mark, codec in _MARKS:
        if head.startswith(mark):
            return codec
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if default == "utf-8" and max(even_zeros, odd_zeros) > 0.4 * len(head) and not min(even_zeros, odd_zeros):
        return "utf-16-le" if odd_zeros else "utf-16-be"
    return default
