"""Raykiln's own folder on this machine."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("RAYKILN_HOME") or "~/.raykiln")))
