"""The built-in equations. Each is written as a user's own would be: the fields, then `d`, then the coefficients."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from raykiln.kinds.pde.derivatives import Derivatives

Form = Literal["conservative", "skew", "convective"]


def carried(u: Any, derivative: Callable[[Any], Any], form: Form) -> Any:
    """u times its derivative. The forms are equal in calculus, and far from it on a coarse grid."""
    if form == "conservative":
        return derivative(u * u) / 2
    return u * derivative(u) if form == "convective" else (u * derivative(u) + derivative(u * u)) / 3


def burgers(u: Any, d: "Derivatives", viscosity: float, form: Form) -> Any:
    return viscosity * d.xx(u) - carried(u, d.x, form)


def kdv(u: Any, d: "Derivatives", dispersion: float, form: Form) -> Any:
    return -dispersion * d.xxx(u) - carried(u, d.x, form)


def burgers_2d(u: Any, v: Any, d: "Derivatives", viscosity: float, form: Form) -> Any:
    return (
        viscosity * d.laplacian(u) - carried(u, d.x, form) - v * d.y(u),
        viscosity * d.laplacian(v) - carried(v, d.y, form) - u * d.x(v),
    )


def gray_scott(
    u: Any, v: Any, d: "Derivatives", diffusion_u: float, diffusion_v: float, feed: float, kill: float
) -> Any:
    reaction = u * v * v
    return (
        diffusion_u * d.laplacian(u) - reaction + feed * (1 - u),
        diffusion_v * d.laplacian(v) + reaction - (feed + kill) * v,
    )


def kolmogorov(u: Any, v: Any, d: "Derivatives", reynolds: float, drag: float, forcing: float, form: Form) -> Any:
    """Without the pressure, which the solvers add."""
    share, uv = {"conservative": 1, "skew": 0.5, "convective": 0}[form], u * v

    def rate(part: Any, flux_x: Any, flux_y: Any) -> Any:
        found = d.laplacian(part) / reynolds - drag * part
        found = found - share * (d.x(flux_x) + d.y(flux_y)) if share > 0 else found
        return found - (1 - share) * (u * d.x(part) + v * d.y(part)) if share < 1 else found

    return rate(u, u * u, uv) + forcing * d.xp.sin(4 * d.points[1]), rate(v, uv, v * v)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """An equation, and the defaults of a job on it."""

    rate: Callable[..., Any] | None = None
    coefficients: Mapping[str, Any] = field(default_factory=dict)
    fields: tuple[str, ...] = ("u",)
    dimensions: int = 1
    length: float = 1
    grid: int
    fine_grid: int
    step: float | None = None
    snapshots: int = 51
    trajectories: int = 32
    start: Literal["waves", "squares", "eddies"] = "waves"
    settling: int = 0
    """Steps that a generated trajectory takes before its first snapshot."""
    incompressible: bool = False
    conserved: bool = False


PRESETS = {
    "burgers": Preset(
        rate=burgers,
        coefficients={"viscosity": 0.01 / math.pi, "form": "conservative"},
        length=2, grid=32, fine_grid=1024, step=0.04, snapshots=26, conserved=True,
    ),
    "kdv": Preset(
        rate=kdv,
        coefficients={"dispersion": 0.0025, "form": "skew"},
        length=2, grid=64, fine_grid=256, step=0.02, conserved=True,
    ),
    "burgers-2d": Preset(
        rate=burgers_2d,
        coefficients={"viscosity": 0.005, "form": "conservative"},
        fields=("u", "v"), dimensions=2, grid=26, fine_grid=104, step=0.04, snapshots=26,
    ),
    "gray-scott": Preset(
        rate=gray_scott,
        coefficients={"diffusion_u": 2e-5, "diffusion_v": 5e-6, "feed": 0.04, "kill": 0.06},
        fields=("u", "v"), dimensions=2, grid=32, fine_grid=128, step=15, trajectories=8, start="squares",
    ),
    "kolmogorov": Preset(
        rate=kolmogorov,
        coefficients={"reynolds": 200.0, "drag": 0.1, "forcing": 1.0, "form": "skew"},
        fields=("u", "v"), dimensions=2, length=2 * math.pi, grid=32, fine_grid=128, step=0.125, snapshots=81,
        trajectories=8, start="eddies", settling=40, incompressible=True,
    ),
}  # fmt: skip
OWN = {1: Preset(grid=64, fine_grid=256), 2: Preset(dimensions=2, grid=32, fine_grid=128, trajectories=8)}
"""For the user's own equation, by its dimensions."""
