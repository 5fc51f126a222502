"""The `game` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.document import written_text
from raykiln.spec.imports import ImportPath
from raykiln.spec.values import Auto, Label, NamesFiles, Parameters, Settings, absolute_path, as_text

GAMBIT_GAMES = ("efg_game", "nfg_game")
_FILE_PARAMETERS = {**dict.fromkeys(GAMBIT_GAMES, "filename"), "bargaining": "instances_file"}


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}.")
    return value


Table = Annotated[
    list[Annotated[list[Annotated[float, BeforeValidator(_not_a_switch)]], Field(min_length=1)]], Field(min_length=1)
]


class PayoffTables(Settings):
    """A one-shot game. Both tables are indexed [the row player's action][the column player's]."""

    row: Table
    """What the row player gets."""
    column: Table
    """What the column player gets."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        rows, width = len(self.row), len(self.row[0])
        for name, table in (("row", self.row), ("column", self.column)):
            for index, line in enumerate(table):
                if len(line) != width:
                    advice = f"has {len(line)} payoffs, and game.payoffs.row.0 has {width}. Give every line as many."
                    raise InputError.at(f"game.payoffs.{name}.{index}", advice)
        if len(self.column) != rows:
            advice = f"has {len(self.column)} lines, and game.payoffs.row has {rows}. Give both one shape."
            raise InputError.at("game.payoffs.column", advice)
        return self


class GameSettings(Settings):
    """The game: a name, a payoff table, or a PettingZoo environment."""

    name: Label | None = None
    """A two-player OpenSpiel game, or harvest."""
    payoffs: PayoffTables | None = None
    """A one-shot game's two tables."""
    pettingzoo: ImportPath | None = None
    """A function that returns a PettingZoo environment, as module:name or file.py:name."""
    params: Annotated[Parameters, NamesFiles.PATH] = Field(default_factory=dict)
    """The named game's parameters, or the function's keyword arguments."""
    random_seats: bool | Auto = "auto"
    """Deal an OpenSpiel game's two roles by a coin, which makes it symmetric. auto does for bargaining."""
    symmetric: bool | Auto = "auto"
    """Keep one population for both players. auto does where the game is known to be symmetric."""

    @property
    def file_parameter(self) -> str | None:
        return _FILE_PARAMETERS.get((self.name or "").partition("(")[0])

    @property
    def file(self) -> str | None:
        """The full path of the file that the game is read from."""
        path = self.params.get(self.file_parameter or "")
        return path if isinstance(path, str) and path else None

    @model_validator(mode="before")
    @classmethod
    def _settle_the_file(cls, values: Any) -> Any:
        """The path starts where it was written, which may be inside the name: `efg_game(filename=a.efg)`."""
        name, params = (values.get("name"), values.get("params") or {}) if isinstance(values, dict) else (None, None)
        if not (isinstance(name, str) and isinstance(params, dict)):
            return values
        game, _, inside = name.removesuffix(")").partition("(")
        if not (key := _FILE_PARAMETERS.get(game)):
            return values
        if written := re.search(f"(?:^|,){key}=([^,]*)", inside):
            params = {key: written_text(written[1], getattr(name, "folder", Path.cwd())), **params}
            rest = inside.replace(written[0], "").strip(",")
            name = f"{game}({rest})" if rest else game
        if isinstance(path := as_text(params.get(key)), str) and path:
            params = {**params, key: str(absolute_path(path))}
        return {**values, "name": name.removesuffix("()") if game in GAMBIT_GAMES else name, "params": params}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in ("name", "payoffs", "pettingzoo") if getattr(self, key) is not None]
        if len(given) != 1:
            has = f"has {' and '.join(given)}" if given else "is empty"
            raise InputError.at("game", f"{has}. Give exactly one of name, payoffs and pettingzoo.")
        if self.payoffs:
            self.refuse_if_set("game", "params", because="a table has no parameters")
        if self.file_parameter == "filename":
            if self.name not in GAMBIT_GAMES or set(self.params) - {"filename"}:
                raise InputError.at("game.params", "a Gambit game takes only filename. Remove the others.")
            if not self.file:
                raise InputError.at("game.params.filename", "is required. Give the path of Gambit's file.")
        if self.name in (None, "harvest"):
            self.refuse_if_set("game", "random_seats", because="it is for OpenSpiel's games")
        return self
