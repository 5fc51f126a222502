"""import-linter reads imports. A path in a string, which is imported later, is held to the same layers here."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from raykiln import sdk

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "platform/raykiln"
LAYERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split(" | ")}


def modules_named_in(path):
    texts = (node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant))
    for name in (name for text in texts for name in re.findall(r"^raykiln\.([\w.]*\w)(?::\w+)?$", str(text))):
        place = PACKAGE / name.replace(".", "/")
        if place.with_suffix(".py").exists() or (place.is_dir() and "." in name):
            yield name


def test_every_part_of_the_package_has_a_layer():
    assert {each.stem for each in PACKAGE.iterdir() if not each.name.startswith(("_", "py.", "examples"))} == set(DEPTH)


def test_no_string_names_a_module_of_a_higher_layer_or_of_another_family():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if not path.match("raykiln/__*")]
    named = [
        (file.with_suffix("").parts, name.split(".")) for file in files for name in modules_named_in(PACKAGE / file)
    ]
    assert len(named) > 30
    assert not [(own, other) for own, other in named if DEPTH[other[0]] < DEPTH[own[0]]]
    assert not [(own, other) for own, other in named if other[0] == "kinds" and list(own[:2]) != other[:2]]


@pytest.mark.parametrize("name", sdk.__all__)
def test_the_sdk_has_each_name_that_it_lists(name):
    assert getattr(sdk, name) is not None


def test_the_sdk_and_the_life_cycle_import_nothing_heavy():
    script = (
        "import sys, raykiln.sdk, raykiln.driver.local; print({'ray', 'torch', 'numpy', 'mlflow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
