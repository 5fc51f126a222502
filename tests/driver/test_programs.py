"""The modules that are run with `python -m`, such as the driver. No test without a cluster starts most of them."""

import ast
from pathlib import Path

import raykiln


def test_a_program_starts_only_below_its_last_definition():
    starts = {}
    for path in Path(raykiln.__file__).parent.rglob("*.py"):
        if 'if __name__ == "__main__":' in (source := path.read_text(encoding="utf-8")):
            starts[path.name] = ast.unparse(ast.parse(source).body[-1]).partition("\n")[0]
    assert "main.py" in starts and starts == dict.fromkeys(starts, "if __name__ == '__main__':")
