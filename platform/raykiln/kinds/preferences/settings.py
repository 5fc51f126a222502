"""The keys of a `preferences` job."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln import sdk

MOST_ITEMS = 2000
_USUAL_CANDIDATES = 32
_Flips = Annotated[int, Field(ge=0)]


class Comparisons(sdk.TableFormat):
    """Tables with a comparison in each row, and perhaps one that describes what is compared."""

    files: sdk.Patterns = Field(default_factory=list)
    """Files, folders or patterns, with the rows in the order in which they were collected."""
    left: sdk.Column = "left"
    """The column with the first item's name."""
    right: sdk.Column = "right"
    """The column with the second item's name."""
    winner: sdk.Column = "winner"
    """The column that says left, right or tie, or names the winner. none if the left item always won."""
    left_wins: sdk.Text | None = None
    """That column's value for a win of the left item, if it is one such as 1, which could mean either."""
    tie: sdk.Text | None = None
    """Its value for a tie, if it is none of tie, draw and 0.5."""
    group: sdk.Column | None = None
    """A column such as a question's id. Rows with the same value share a fold. By default a pair's rows do."""
    items: sdk.Patterns = Field(default_factory=list)
    """A table with a row for each item. Its features let one item's comparisons inform another's."""
    item: sdk.Column | None = None
    """Its column of names. The default is the first."""
    features: sdk.Columns | None = None
    """Its columns that the reward is linear in. The default is all the others. With [] each item has its own score."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.items:
            self.refuse_if_set("data", "item", "features", because="does nothing without data.items")
        if self.left == self.right:
            raise sdk.InputError.at("data.right", "is the same column as data.left. Name the other item's.")
        return self

    def named_columns(self) -> dict[str, list[str]]:
        names = {
            "left": self.left,
            "right": self.right,
            "winner": self.winner != "none" and self.winner,
            "group": self.group,
        }
        return {key: [name] for key, name in names.items() if name}


class Simulator(sdk.Settings):
    """A judge with a hidden linear reward, and an adversary who flips some of its answers."""

    dimensions: Annotated[int, Field(ge=2, le=64)] = 5
    """Of the features."""
    candidates: Annotated[int, Field(ge=2, le=MOST_ITEMS)] | sdk.Auto = "auto"
    """Different corners of a cube. auto is 32, or all if there are fewer."""
    offered: Annotated[int, Field(ge=2)] | Literal["all"] = "all"
    """How many of them, drawn at random, a round may choose among."""
    attack: Literal["targeted", "early", "random"] = "targeted"
    """Which answers are flipped: the first that agree with the true order, the first of all, or any."""
    flips: _Flips | sdk.Auto = "auto"
    """How many. auto is `corruptions`, which the learner is told."""
    problems: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Hidden rewards. The regret is the mean over them."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.count > 2**self.dimensions:
            raise sdk.InputError.at(
                "simulator.candidates", f"is above the cube's {2**self.dimensions} corners. Lower it."
            )
        if self.offered != "all" and self.offered > self.count:
            raise sdk.InputError.at("simulator.offered", f"is above the {self.count} candidates. Lower it.")
        return self

    @property
    def count(self) -> int:
        return min(_USUAL_CANDIDATES, 2**self.dimensions) if self.candidates == "auto" else self.candidates


class PreferencesJob(sdk.Job):
    """Learn a reward from comparisons, and choose the next ones."""

    data: Comparisons | None = None
    """Files of comparisons, or the items that a judge compares."""
    simulator: Simulator | None = None
    """A simulated judge, in place of those. `{}` takes its defaults."""
    judge: sdk.ImportPath | None = None
    """Your function, as file.py:name, which is given two rows of data.items and answers left, right or tie."""
    corruptions: _Flips = 0
    """The most answers that may be false on purpose. With 0, every comparison has the weight 1."""
    rounds: Annotated[int, Field(ge=1, le=10_000_000)] | sdk.Auto = "auto"
    """Comparisons to ask of a simulator or a judge. auto is 2,000 of the first, or 300 of the second."""
    repeats: sdk.Count = 5
    """The most times that a judge is asked about one pair."""
    own_scores: Annotated[float, Field(ge=0, le=100)] | sdk.Auto = "auto"
    """How large an item's own score may be, beside what its features give. auto is chosen by the folds, or is 1."""
    beta: Annotated[float, Field(ge=0)] = 2.0
    """How much a pair's uncertainty counts, beside its reward, in the choice of the next."""
    alpha: sdk.Positive | sdk.Auto = "auto"
    """A comparison whose uncertainty is above it gets a weight under 1. auto follows from corruptions."""
    bound: Annotated[float, Field(gt=0, le=20)] | sdk.Auto = "auto"
    """How long the reward's vector may be. The penalty is 1 / bound². auto is 1 for a file, and else 2."""
    slopes: Literal["local", "fixed"] = "local"
    """Whether the uncertainty of an online choice uses each comparison's own slope, or the least there can be."""
    suggestions: Annotated[int, Field(ge=0, le=1000)] = 10
    """Pairs to suggest for the next comparisons."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        files = self.data and self.data.files and not self.judge  # A judge starts from any that there are.
        given = {"data.files": files, "simulator": self.simulator, "judge": self.judge}
        if len(sources := [key for key, value in given.items() if value]) != 1:
            problem = (
                f"gives comparisons, and so does {sources[0]}." if sources else "is required, or simulator or judge."
            )
            raise sdk.InputError.at(
                sources[-1] if sources else "data.files", f"{problem} Keep one; `simulator: null` removes that one."
            )
        if self.judge and not (self.data and self.data.items):
            raise sdk.InputError.at("data.items", "is required beside judge. Name a table of what it may compare.")
        if self.simulator and self.data:
            raise sdk.InputError.at("data", "does nothing beside simulator, which has its own items. Remove one.")
        online = (self.is_online, "a simulator or a judge")
        needs = {"rounds": online, "slopes": online, "repeats": (self.judge, "a judge")}
        for key, (is_there, what) in (needs | {"own_scores": (self.data and self.data.items, "data.items")}).items():
            if not is_there and getattr(self, key) != type(self).model_fields[key].default:
                raise sdk.InputError.at(key, f"does nothing without {what}. Remove it.")
        return self

    @property
    def is_online(self) -> bool:
        return bool(self.simulator or self.judge)

    @property
    def round_count(self) -> int:
        return self.rounds if self.rounds != "auto" else 2000 if self.simulator else 300

    @property
    def length(self) -> float:
        return self.bound if self.bound != "auto" else 2.0 if self.is_online else 1.0

    def import_paths(self) -> list[str]:
        return [self.judge] if self.judge else []

    def gpu_workers(self) -> int:
        return 0

    def draws(self) -> bool:
        return True

    def shortened(self) -> dict[str, Any]:
        return ({"rounds": 30} if self.is_online else {}) | ({"simulator.problems": 2} if self.simulator else {})
