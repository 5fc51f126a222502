"""Install a job's `env.pip` on a node.

Ray's own installer sees only a runtime environment's `env_vars`, which are also on every worker's command line, so
it cannot be given a secret. This one runs in the job's own processes. It fills a module folder that the job ships
with only its requirements in it, so Ray puts that folder first on the path, shares it between jobs, and removes it.
"""

import base64
import contextlib
import fcntl
import importlib.util
import json
import os
import re
import site
import subprocess
import sys
import venv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from raykiln.spec.secrets import mask

PACKAGES_VARIABLE = "RAYKILN_PACKAGES"
ORDER_FILE = "raykiln-packages.json"

_NODES_FILE = "~nodes.pth"
"""Python reads such files in the order of their names, so this one is last."""
_FAILED = "pip failed. "
_INDEX_VARIABLE = re.compile(r"PIP_.*(URL|INDEX|LINKS)")
_LOGIN = re.compile(r"(?P<scheme>https?://)(?P<login>[^/\s]+)@(?P<place>[^/\s]+)")


def order(requirements: Sequence[str], variables: Mapping[str, str]) -> bytes:
    """The content of that folder. Jobs that would ask different indexes do not share their packages."""
    settings = {name: value for name, value in variables.items() if _INDEX_VARIABLE.fullmatch(name)}
    indexes = {name: _LOGIN.sub(r"\g<scheme>\g<place>", value) for name, value in settings.items()}
    return json.dumps({"requirements": list(requirements), "indexes": indexes}, sort_keys=True).encode()


def use_packages(hidden: Sequence[str]) -> str:
    """Install them if this node has not yet, and return the Python that has them. No error shows a `hidden` text."""
    folder = next(Path(each) for each in sys.path if Path(each, ORDER_FILE).is_file())
    environment, done = folder / ".venv", folder / ".installed"
    packages = environment / f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    with (folder / ORDER_FILE).open("r+") as file:
        # Not `filelock`: the job may bring its own version, and pip must inherit the lock.
        fcntl.flock(file, fcntl.LOCK_EX)
        if not done.exists():
            _create(environment, packages)
            failure = _pip_install(environment, json.load(file)["requirements"], file.fileno())
            if (packages / "ray").exists():
                failure = f"{_FAILED}It needs another version of Ray than the cluster's"
            if failure:
                raise RuntimeError(mask(failure, hidden))
            for each in packages.iterdir():
                # The folder comes before Python's own modules, which some old packages bring copies of.
                if each.name.partition(".")[0] not in sys.stdlib_module_names and each.name != _NODES_FILE:
                    with contextlib.suppress(FileExistsError):
                        (folder / each.name).symlink_to(each)
            done.touch()
    before = list(sys.path)
    site.addsitedir(str(folder))
    # What an editable package adds goes where the new environment has it: ahead of the node's packages.
    place = next((index for index, each in enumerate(before) if each in _nodes_folders()), len(before))
    sys.path[:] = [*before[:place], *(each for each in sys.path if each not in before), *before[place:]]
    importlib.invalidate_caches()
    os.environ["PATH"] = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", os.defpath)])
    return str(environment / "bin/python")


def _create(environment: Path, packages: Path) -> None:
    """One that has the node's packages and its settings. pip takes those as installed, and leaves them alone."""
    venv.create(environment, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    lines = [f"import site; site.addsitedir({each!r})\n" for each in _nodes_folders()]
    (packages / _NODES_FILE).write_text("".join(lines))
    (environment / "pip.conf").symlink_to(Path(sys.prefix, "pip.conf"))


def _nodes_folders() -> list[str]:
    return [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]


def _pip_install(environment: Path, requirements: Sequence[str], lock: int) -> str | None:
    """What pip said, if it failed."""
    lines = re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), "\n".join(requirements))
    logins = _Logins()
    lines = logins.taken_from(lines)
    indexes = {name: logins.taken_from(value) for name, value in os.environ.items() if _INDEX_VARIABLE.fullmatch(name)}
    with _in_memory(lines) as listing, _in_memory(logins.netrc()) as netrc:
        options = ["--disable-pip-version-check", "--no-cache-dir", "--no-input", "--no-user", "-r", listing]
        result = subprocess.run(
            [environment / "bin/python", "-m", "pip", "install", *options],
            env={**os.environ, **indexes, **logins.for_git(), "NETRC": netrc},
            cwd=environment,
            pass_fds=[lock],  # It may outlive this process.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    if not result.returncode:
        return None
    said = result.stdout.replace(listing, "env.pip").strip().splitlines() or [f"It ended with code {result.returncode}"]
    errors = [line for line in said if line.lower().startswith("error:")]
    return "\n".join([*said[-40:], _FAILED + (errors or said)[-1].rstrip(".")])


def pip_failure_in(message: str) -> str | None:
    """Ray hands on a failure to prepare a process only as text."""
    found = re.search(f"{re.escape(_FAILED)}.*", message)
    advice = "Correct the requirement. A path must be on every node, and a private index in env.secrets."
    return found and f"{found[0].strip()}. {advice}"


class _Logins:
    """pip would put an address with its login on the command lines of git and of the builds that it starts."""

    def __init__(self) -> None:
        self._by_host: dict[str, tuple[str, str]] = {}
        self._by_server: dict[str, tuple[str, str]] = {}

    def taken_from(self, text: str) -> str:
        def take(found: re.Match[str]) -> str:
            user, _, password = found["login"].partition(":")
            login, server = (unquote(user), unquote(password)), found["scheme"] + found["place"]
            if self._by_host.setdefault(re.sub(r":\d+$", "", found["place"]).lower(), login) != login:
                return found[0]  # A netrc file has one login for a host.
            self._by_server[server] = login
            return server

        return _LOGIN.sub(take, text)

    def netrc(self) -> str:
        """These logins after the node's own, over which they win."""
        nodes = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
        entries = [
            f"machine {host} login {json.dumps(user, ensure_ascii=False)} "
            f"password {json.dumps(password, ensure_ascii=False)}"
            for host, (user, password) in self._by_host.items()
        ]
        return "\n".join([nodes.read_text() if nodes.is_file() else "", "", *entries, ""])

    def for_git(self) -> dict[str, str]:
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        variables = {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(first + len(self._by_server))}
        for number, (server, login) in enumerate(self._by_server.items(), first):
            encoded = base64.b64encode(":".join(login).encode()).decode()
            variables[f"GIT_CONFIG_KEY_{number}"] = f"http.{server}/.extraHeader"
            variables[f"GIT_CONFIG_VALUE_{number}"] = f"Authorization: Basic {encoded}"
        return variables


@contextlib.contextmanager
def _in_memory(text: str) -> Iterator[str]:
    """The path of a file that is on no disk, and that only this account can open."""
    with open(os.memfd_create("raykiln"), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
