"""The kind of docs/writing-a-kind.md, taken from that page."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/writing-a-kind.md"


def files_on_the_page():
    """Each block of code whose first line names its file."""
    return dict(re.findall(r"^```\w+\n# (\S+\.(?:py|toml))\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))


def install(folder):
    """Build the package and install it with pip. Gives the project's folder, and that of the installed package."""
    project, site = folder / "project", folder / "site"
    for name, text in (files_on_the_page() | {"README.md": PAGE.read_text()}).items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, project], check=True)
    return project, site
