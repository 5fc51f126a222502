"""Import paths of the user's own code."""

import sys

import pytest
from pydantic import TypeAdapter

from raykiln.errors import InputError
from raykiln.spec.document import written_text
from raykiln.spec.imports import ImportPath, import_named, own_code, require_findable


@pytest.fixture
def settled(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def settle(text, folder, files):
        for name, code in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(code)
        check = TypeAdapter(ImportPath).validate_python
        return check(check(written_text(text, tmp_path / folder)))

    return settle


def test_two_files_of_one_name_stay_apart(settled):
    paths = [settled("same_name.py:VALUE", folder, {"same_name.py": f"VALUE = {folder!r}"}) for folder in "pq"]
    assert [import_named(path, "key") for path in paths] == ["p", "q"]


def test_a_package_needs_no_init_file_and_is_shipped_whole(settled, tmp_path):
    path = settled("bare.duel:X", "p", {"bare/duel.py": "from .parts import X", "bare/parts.py": "X = 7"})
    assert import_named(path, "key") == 7 and own_code(path) == tmp_path / "p/bare"


def test_a_file_that_would_hide_an_installed_module_is_refused(settled):
    with pytest.raises(InputError, match="would hide the installed module"):
        require_findable(settled("yaml.py:make", "p", {"yaml.py": ""}), "key")
