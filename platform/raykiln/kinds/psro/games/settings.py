"""The `game` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.imports import ImportPath
from raykiln.spec.values import Auto, Label, Parameters, Settings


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
    params: Parameters = Field(default_factory=dict)
    """The named game's parameters, or the function's keyword arguments."""
    random_seats: bool | Auto = "auto"
    """Deal an OpenSpiel game's two roles by a coin, which makes it symmetric. auto does for bargaining."""
    symmetric: bool | Auto = "auto"
    """Keep one population for both players. auto does where the game is known to be symmetric."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in ("name", "payoffs", "pettingzoo") if getattr(self, key) is not None]
        if len(given) != 1:
            has = f"has {' and '.join(given)}" if given else "is empty"
            raise InputError.at("game", f"{has}. Give exactly one of name, payoffs and pettingzoo.")
        if self.payoffs:
            self.refuse_if_set("game", "params", because="a table has no parameters")
        if self.name in (None, "harvest"):
            self.refuse_if_set("game", "random_seats", because="it is for OpenSpiel's games")
        return self
