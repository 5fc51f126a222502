"""The prompts that `raykiln predict` continues: a table's column, or the lines of a .txt file."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas

from raykiln.data.columns import refuse_cells, require_columns
from raykiln.data.files import DataFile, read_lines
from raykiln.data.reading import PLACE, read_chunks
from raykiln.data.settings import TableFormat
from raykiln.errors import InputError


def read_prompts(file: Path, field: str, rows: int, table: Mapping[str, Any]) -> Iterator[pandas.DataFrame]:
    source, settings = DataFile(file), TableFormat(**table)
    if source.suffix != ".txt":
        yield from read_chunks(file, settings, rows=rows, types={field: "text"})
        return
    numbered = enumerate(read_lines(source, settings.encoding), start=1)
    lines = (((str(file), number), line.removesuffix("\n")) for number, line in numbered if line.strip())
    while batch := dict(itertools.islice(lines, rows)):
        yield pandas.DataFrame({field: list(batch.values())}, pandas.MultiIndex.from_tuples(batch, names=PLACE))


def prompts_in(batch: Any, field: str) -> list[str]:
    if not isinstance(batch, pandas.DataFrame):
        raise InputError(f"The input is no table. Give a data frame with the column {field!r}, or the path of a file.")
    require_columns(batch, [field])
    prompts = batch[field].tolist()
    wrong = pandas.Series([not isinstance(each, str) for each in prompts]).to_numpy(bool)
    refuse_cells(batch, field, wrong, "Write the prompt's text there, or remove the row.")
    return list(prompts)
