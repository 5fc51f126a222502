"""Per-sample conditions from a CSV table."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykiln.errors import InputError
from raykiln.spec.encoding import sniff_encoding

_KEY = "data.conditions_file"


@dataclass(frozen=True)
class ConditionsTable:
    path: Path
    rows: dict[str, dict[str, list[float]]]

    def of(self, mesh_path: Path) -> dict[str, list[float]]:
        return self.rows[self.row_name(mesh_path)]

    def require_own_rows(self, mesh_paths: Iterable[Path]) -> None:
        served: dict[str, Path] = {}
        for path in mesh_paths:
            other = served.setdefault(name := self.row_name(path), path)
            if other.resolve() != path.resolve():
                depth = next(n for n in range(1, len(path.parts) + 1) if path.parts[-n:] != other.parts[-n:])
                ends = " and ".join(Path(*each.parts[-depth:]).as_posix() for each in (other, path))
                problem = f"{other} and {path} would share the row {name} of {self.path}."
                raise InputError.at(_KEY, f"{problem} Give each its own, starting with {ends}.")

    def row_name(self, mesh_path: Path) -> str:
        """The row that names the longest end of the mesh's path, with or without its ending."""
        for depth in range(len(mesh_path.parts), 0, -1):
            end = Path(*mesh_path.parts[-depth:])
            for name in (end.as_posix(), end.with_suffix("").as_posix()):
                if name in self.rows:
                    return name
        advice = f"Add one that starts with {mesh_path.name}: the first column names the files."
        raise InputError.at(_KEY, f"{self.path} has no row for {mesh_path}. {advice}")


def read_conditions(path: Path, names: Sequence[str]) -> ConditionsTable:
    """Those of `names` that the table has. Its header is the first line that has one of them."""
    try:
        raw = path.read_bytes()
        return _parse(raw.decode(sniff_encoding(raw[:4096])), path, names)
    except OSError as error:
        raise InputError.at(_KEY, f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError.at(_KEY, f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise InputError.at(_KEY, f"{path} is not a CSV table ({error}). Save it as CSV UTF-8.") from None


def _parse(text: str, path: Path, names: Sequence[str]) -> ConditionsTable:
    wanted = {name.casefold() for name in names}
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        lines = ([cell.strip() for cell in row] for row in reader)
        if header := next((row for row in lines if wanted.intersection(map(str.casefold, row[1:]))), None):
            break
    else:
        raise InputError.at(_KEY, f"{path} has no column {' or '.join(names)}. Name it in the header line.")

    columns = _columns(header, names, f"{path}:{reader.line_num}")
    rows: dict[str, dict[str, list[float]]] = {}
    for row in filter(any, lines):
        place, name = f"{path}:{reader.line_num}", row[0].replace("\\", "/").removeprefix("./")
        if name in rows:
            raise InputError.at(_KEY, f"{place} names {name} a second time. Keep one row.")
        if any(row[len(header) :]):
            raise InputError.at(_KEY, f"{place} has more cells than the header. Write numbers like 0.85.")
        cells = row + [""] * len(header)
        rows[name] = {column: [_number(cells[index], column, place)] for column, index in columns.items()}
    return ConditionsTable(path, rows)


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
