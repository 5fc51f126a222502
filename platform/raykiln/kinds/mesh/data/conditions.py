"""Per-sample conditions from a CSV table."""

import csv
import math
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from raykiln.data.files import DataFile, read_lines
from raykiln.errors import InputError

Row = dict[str, list[float]]

_KEY = "data.conditions_file"


class _TableFile(DataFile):
    def setting(self, name: str) -> str:
        return f"data.{name} or --{name}"


def read_conditions(
    path: Path, names: Sequence[str], meshes: Iterable[Path], encoding: str = "utf-8", delimiter: str = "auto"
) -> dict[Path, Row]:
    """For each of `meshes`, those of `names` that the table has. Its header is the first line that has one of them."""
    try:
        rows = _parse(list(read_lines(_TableFile(path, _KEY), encoding)), path, names, delimiter)
    except csv.Error as error:
        raise InputError.at(_KEY, f"{path} is not a CSV table ({error}). Save it as CSV UTF-8.") from None
    return {mesh: rows[name] for mesh, name in _row_names(meshes, rows, path).items()}


def _row_names(meshes: Iterable[Path], rows: Container[str], path: Path) -> dict[Path, str]:
    """Each mesh gets the row that names the longest end of its path, with or without its ending."""
    found, served = {}, dict[str, Path]()
    for mesh in meshes:
        ends = (Path(*mesh.parts[start:]) for start in range(len(mesh.parts)))
        spellings = (each.as_posix() for end in ends for each in (end, end.with_suffix("")))
        if not (name := next((each for each in spellings if each in rows), None)):
            advice = f"Add one that starts with {mesh.name}: the first column names the files."
            raise InputError.at(_KEY, f"{path} has no row for {mesh}. {advice}")
        if (other := served.setdefault(name, mesh)).resolve() != mesh.resolve():
            depth = next(n for n in range(1, len(mesh.parts) + 1) if mesh.parts[-n:] != other.parts[-n:])
            both = " and ".join(Path(*each.parts[-depth:]).as_posix() for each in (other, mesh))
            problem = f"{other} and {mesh} would share the row {name} of {path}."
            raise InputError.at(_KEY, f"{problem} Give each its own, starting with {both}.")
        found[mesh] = name
    return found


def _parse(lines: list[str], path: Path, names: Sequence[str], delimiter: str) -> dict[str, Row]:
    wanted = set(map(str.casefold, names))
    # The names tell the delimiter. `csv.Sniffer` does not know them, and would split `file,mach,|U|` at the bars.
    for each in ",;\t|" if delimiter == "auto" else delimiter:
        reader = csv.reader(lines, delimiter=each, skipinitialspace=True)
        table = ([cell.strip() for cell in row] for row in reader)
        if header := next((row for row in table if wanted.intersection(map(str.casefold, row[1:]))), None):
            break
    else:
        other = "" if delimiter == "auto" else ", or correct data.delimiter or --delimiter"
        raise InputError.at(_KEY, f"{path} has no column {' or '.join(names)}. Name it in the header line{other}.")

    columns = _columns(header, names, f"{path}:{reader.line_num}")
    rows: dict[str, Row] = {}
    for row in filter(any, table):
        place, name = f"{path}:{reader.line_num}", row[0].replace("\\", "/").removeprefix("./")
        if name in rows:
            raise InputError.at(_KEY, f"{place} names {name} a second time. Keep one row.")
        if any(row[len(header) :]):
            raise InputError.at(_KEY, f"{place} has more cells than the header. Write numbers like 0.85.")
        cells = row + [""] * len(header)
        rows[name] = {column: [_number(cells[index], column, place)] for column, index in columns.items()}
    return rows


def _columns(header: list[str], names: Sequence[str], place: str) -> dict[str, int]:
    """An exact name wins. One in another case counts only if it can be nothing else."""
    columns: dict[str, int] = {}
    cells = list(enumerate(header))[1:]
    for name in names:
        found = [index for index, cell in cells if cell == name] or [
            index for index, cell in cells if cell.casefold() == name.casefold() and cell not in names
        ]
        if len(found) > 1:
            both = " and ".join(f"{index + 1} ({header[index]})" for index in found)
            raise InputError.at(_KEY, f"{place} has {name!r} more than once, as columns {both}. Rename all but one.")
        if found and found[0] in columns.values():
            problem = f"has one column {header[found[0]]!r} for two conditions whose names differ only in case."
            raise InputError.at(_KEY, f"{place} {problem} Name a column exactly {name!r}.")
        if found:
            columns[name] = found[0]
    return columns


def _number(cell: str, column: str, place: str) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise InputError.at(_KEY, f"{place} has {cell!r} as {column}. Write a number like 0.85.")
