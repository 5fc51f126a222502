"""The files and the commands that a page of the manual shows, and a reader who types them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"

NOT_RUN = {
    "make ": "it installs the checkout, or runs these tests",
    "source .venv/": "the tests have their environment already",
    "pip install ": "tests/install installs from a wheel and from git",
    "raykiln node join ": "Ray lets no node join a head on loopback, so tests/many_nodes/test_tutorial.py runs it",
}
"""How a command begins that `Reader.follow` leaves out, and why."""


def _blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def files_on(page):
    """Each block that is not of commands is a file, and its first line has the name."""
    texts = [text for language, text in _blocks(page) if language != "sh"]
    return {re.match(r"# (\w+\.\w+)\n", text)[1]: text for text in texts}


def commands_on(page):
    lines = [line for language, text in _blocks(page) if language == "sh" for line in text.splitlines()]
    return [re.sub(r"\s+#.*", "", line) for line in lines if line.strip()]


def arguments_of(command):
    """Those of a `raykiln` command, without a redirection."""
    return shlex.split(command.partition(" > ")[0])[1:]


class Reader:
    """Somebody with an empty home, who has saved a page's files in a new folder."""

    def __init__(self, page, folder):
        self.page, self.folder, self.said = page, folder / "project", {}
        self.folder.mkdir()
        (folder / "user").mkdir()
        for name, text in files_on(page).items():
            (self.folder / name).write_text(text)
        unset = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")
        self.env = {name: value for name, value in os.environ.items() if name not in unset}
        self.env |= {"HOME": str(folder / "user"), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def follow(self, substitutes=None, start=None):
        """`substitutes` replace the page's placeholders. `start` is given the command that stays in the foreground."""
        for shown in commands_on(self.page):
            if shown.startswith(tuple(NOT_RUN)):
                continue
            command = shown
            for placeholder, value in (substitutes or {}).items():
                command = command.replace(placeholder, value)
            hosts = re.findall(r"(?:https?://|s3://|--listen )([^/:\s]+)", command)
            assert set(hosts) <= {"127.0.0.1"}, f"give a substitute on loopback for the address in: {shown}"
            if command.startswith("raykiln node head"):
                start(command)
            elif command.startswith("export "):
                self.env |= dict(word.split("=", 1) for word in shlex.split(command)[1:])
            else:
                self.said[shown] = self.type(command)

    def type(self, command):
        """All that the command prints."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(["bash", "-c", command], env=self.env, cwd=self.folder, timeout=280, **options)
        assert result.returncode == 0 and "Traceback" not in result.stdout, f"{command}\n{result.stdout}"
        return result.stdout

    def heard(self, beginning):
        """What the last command that begins so printed."""
        return [text for command, text in self.said.items() if command.startswith(beginning)][-1]
