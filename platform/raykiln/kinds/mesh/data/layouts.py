"""Where the files of the public benchmarks lie, and how each set is split. `layout_readers` reads them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raykiln.errors import InputError
from raykiln.kinds.mesh.files.companions import companions

Part = Literal["train", "val"]


@dataclass(frozen=True)
class Case:
    """What one task reads: a file, or a few that belong together."""

    paths: tuple[Path, ...]
    part: Part
    layout: str | None = None

    @property
    def key(self) -> str:
        """The job key that named it."""
        return "data.root" if self.layout else f"data.{self.part}"

    def files(self) -> list[Path]:
        """With their companions."""
        return [*self.paths, *(each for each in companions(self.paths[0]) if each.is_file())]


Files = dict[Part, list[tuple[Path, ...]]]


@dataclass(frozen=True)
class Layout:
    find: Callable[[Path], Files]
    targets: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    """The files that `find` reads."""


def _file(root: Path, pattern: str) -> Path:
    if found := next((path for depth in ("", "*/", "*/*/") for path in sorted(root.glob(depth + pattern))), None):
        return found
    raise InputError.at("data.root", f"{root} has no {pattern}. Give the folder of the unpacked data set.")


def _shared(*names: str) -> Callable[[Path], Files]:
    """Files that hold both parts along their sample axis."""

    def find(root: Path) -> Files:
        paths = tuple(_file(root, name) for name in names)
        return {"train": [paths], "val": [paths]}

    return find


def _darcy(root: Path) -> Files:
    train, val = (_file(root, f"piececonst_r421_N1024_smooth{number}.mat") for number in (1, 2))
    return {"train": [(train,)], "val": [(val,)]}


def _shapenet_car(root: Path) -> Files:
    pairs = [(path, path.with_name("hexvelo_smpl.vtk")) for path in sorted(root.glob("param*/*/quadpress_smpl.vtk"))]
    whole: list[tuple[Path, ...]] = [pair for pair in pairs if pair[1].is_file()]
    held_out = [pair for pair in whole if pair[0].parent.parent.name == "param0"]
    return {"train": [pair for pair in whole if pair not in held_out], "val": held_out}


def _listed(index: Path, key: str) -> list[str]:
    try:
        return [str(name) for name in json.loads(index.read_bytes())[key]]
    except (ValueError, KeyError, TypeError):
        raise InputError.at("data.root", f"{index} has no list {key!r}. Fetch it again.") from None


def _airfrans(root: Path) -> Files:
    index = _file(root, "manifest.json")

    def files(key: str) -> list[tuple[Path, ...]]:
        ends = ("internal.vtu", "aerofoil.vtp")
        return [tuple(index.parent / name / f"{name}_{end}" for end in ends) for name in _listed(index, key)]

    return {"train": files("full_train"), "val": files("full_test")}


def _drivaernet(root: Path) -> Files:
    def files(part: Part) -> list[tuple[Path, ...]]:
        names = _file(root, f"{part}_design_ids.txt").read_text(encoding="utf-8-sig", errors="replace").split()
        # The set is published in pieces, so the lists may name designs that were not fetched.
        return [(path,) for name in names if (path := root / "PressureVTK" / f"{name}.vtk").is_file()]

    return {"train": files("train"), "val": files("val")}


def _aircraft(root: Path) -> Files:
    index = _file(root, "airplane_dataset.json")

    def files(key: str) -> list[tuple[Path, ...]]:
        return [(index.parent / f"{Path(name).name.removesuffix('.h5')}.h5",) for name in _listed(index, key)]

    return {"train": files("train_set"), "val": files("test_set")}


def _drivaerml(name: str) -> Callable[[Path], Files]:
    def find(root: Path) -> Files:
        paths = sorted(root.glob(f"run_*/{name}"), key=lambda path: (len(path.parent.name), path.parent.name))
        held_out = paths[::-9]  # One in nine, as in a split of 400 and 50.
        return {"train": [(path,) for path in paths if path not in held_out], "val": [(path,) for path in held_out]}

    return find


LAYOUTS = {
    "darcy": Layout(_darcy, ("sol",), ("coeff",)),
    "navier-stokes": Layout(_shared("NavierStokes_V1e-5_N1200_T20.mat"), ("vorticity",), ("history",)),
    "plasticity": Layout(_shared("plas_N987_T20.mat"), ("position", "displacement"), ("die",), ("time",)),
    "elasticity": Layout(_shared("Random_UnitCell_XY_10.npy", "Random_UnitCell_sigma_10.npy"), ("sigma",)),
    "airfoil": Layout(_shared(*(f"NACA_Cylinder_{name}.npy" for name in "XYQ")), ("mach",)),
    "pipe": Layout(_shared(*(f"Pipe_{name}.npy" for name in "XYQ")), ("velocity",)),
    "shapenet-car": Layout(_shapenet_car, ("velocity", "pressure"), ("distance", "normals")),
    "airfrans": Layout(
        _airfrans, ("U", "p", "nut"), ("inlet", "distance", "normals"), ("speed", "angle"), ("manifest.json",)
    ),
    "drivaernet": Layout(_drivaernet, ("p",), ("normals",), indexes=("train_design_ids.txt", "val_design_ids.txt")),
    "aircraft": Layout(
        _aircraft,
        ("Cp", "Rho", "U", "V", "W", "Pressure"),
        ("normals",),
        ("Ma", "alpha", "beta"),
        ("airplane_dataset.json",),
    ),
    "drivaerml": Layout(_drivaerml("boundary_*.vtp"), ("pMeanTrim", "wallShearStressMeanTrim"), ("normals",)),
    "drivaerml-volume": Layout(_drivaerml("volume_*.vtu"), ("CptMeanTrim", "UMeanTrim")),
}


def layout_cases(name: str, root: Path) -> list[Case]:
    if not root.is_dir():
        raise InputError.at("data.root", f"{root} is not a folder. Give the folder of the unpacked data set.")
    cases: list[Case] = []
    for part, groups in LAYOUTS[name].find(root).items():
        if not groups:
            raise InputError.at("data.root", f"{root} has no {part} files in the {name} layout. Check the folder.")
        if missing := [path for paths in groups for path in paths if not path.is_file()]:
            raise InputError.at("data.root", f"{missing[0]} is listed, but missing. Fetch it, or unlist it.")
        cases += (Case(paths, part, name) for paths in groups)
    return cases


def layout_files(name: str, root: Path) -> list[Path]:
    """A published set holds much that its layout never reads."""
    paths = [path for case in layout_cases(name, root) for path in case.paths]
    return [*paths, *(_file(root, index) for index in LAYOUTS[name].indexes)]
