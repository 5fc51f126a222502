import shutil
from pathlib import Path

import pytest

from raykiln.services.node import head_start
from raykiln.services.processes import free_ports


@pytest.mark.parametrize("words", [["--temp-dir", "{}"], ["--temp-dir={}"], []])
def test_rays_folder_lies_in_a_private_one_wherever_it_is_put(tmp_path, words):
    (shared := tmp_path / "shared").mkdir(mode=0o777)
    options = ["--num-cpus=0", *(word.format(shared) for word in words)]
    start = head_start("127.0.0.1", 0, "127.0.0.1", free_ports({"any": 0})["any"], options)
    [around] = [Path(word.partition("=")[2]).parent for word in start.command if word.startswith("--temp-dir")]
    mode = around.stat().st_mode
    shutil.rmtree(around)
    assert mode & 0o077 == 0 and (around.parent == shared) == bool(words) and "--num-cpus=0" in start.command
