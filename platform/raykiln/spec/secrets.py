"""Tell a secret from a setting. A job is saved with its run, so it may name secrets but not hold them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from raykiln.errors import Problem

WITHHELD = "(withheld)"
"""Stands for a value in a copy of a job that others may see."""

_ADDRESS = re.compile(r"(?<![\w+.-])(?P<scheme>[\w+.-]+)://(?P<login>[^/\s]*)@")
_OPTION = re.compile(
    r"(?<![^\s?&;])-{0,2}(?:[\w.]{0,30}password|passwd|pwd|(?:access_|private_)?token|api[_-]?key|accountkey|sig"
    r"|(?:x-amz-|x-goog-)?signature)=(?P<secret>[^&;\s]+)",
    re.IGNORECASE,
)
_ISSUED = re.compile(
    r"(?<![\w/.-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]{0,60}\d)[\w-]{32,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|Bearer [\w.~+/=-]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*)"
)
"""The shapes that services give their tokens."""
_REFERENCE = re.compile(r"\$\{\w+\}")
_PASSWORD_NAME = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|_PWD|API_?KEY)$")
_LONG_KEY = re.compile(r"(?=.*\d)[\w+/=-]{12,}")
"""A value that makes a secret of a name that only may be one, such as OPENAI_KEY or TOKEN_2."""
_POSSIBLE_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)(_|$)")
_POINTING_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|ID|ARN)$|(CACHE|SORT|PARTITION|PRIMARY|PUBLIC)_KEY$")
_SECRET_NAME = re.compile(
    r"(SECRET|(^|_)(PASS|PAT|AUTH|CREDENTIALS?)|TOKEN"
    r"|(SECRET|ACCESS|PRIVATE|ACCOUNT|SIGNING|ENCRYPTION|LICENSE|MASTER|AUTH|APP|CLIENT|SERVICE)_?KEY(_ID|_BASE)?)$"
)
_NOT_SECRET_NAME = re.compile(r"(^|_)((PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP|PER)_TOKEN|(FORWARD|BACKWARD)_PASS)$")
_SWITCH = re.compile(r"\d?|true|false|yes|no|on|off|none", re.IGNORECASE)
_PATH = re.compile(r"~?/(.*\.\w{1,5}|(run|etc|var|home|mnt|opt)/.*)")


def secrets_in(text: str) -> list[str]:
    """The passwords and tokens that a text holds, as they are written and as they are meant."""
    written = (text[start:end] for start, end in _spans(text))
    return [form for each in written for form in dict.fromkeys((each, unquote(each)))]


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [*map(_span_in_login, _ADDRESS.finditer(text)), *(each.span("secret") for each in _OPTION.finditer(text))]
    spans += [each.span() for each in _ISSUED.finditer(text)]
    return sorted((start, end) for start, end in spans if _is_value(text[start:end]))


def _span_in_login(address: re.Match[str]) -> tuple[int, int]:
    (start, end), (user, _, password) = address.span("login"), address["login"].partition(":")
    if password and password != "x-oauth-basic":
        return end - len(password), end
    # Over HTTP a login with no password is a token. Elsewhere, as in ssh://git@host, it is a name.
    return start, start + len(user) * address["scheme"].lower().endswith(("http", "https"))


def _is_value(text: str) -> bool:
    return not (_SWITCH.fullmatch(text) or _REFERENCE.fullmatch(text))


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable's name or its value says that it is one."""
    return is_secret_throughout(name, value) or bool(secrets_in(value))


def is_secret_throughout(name: str, value: str) -> bool:
    name = name.upper()
    if _SWITCH.fullmatch(value) or _NOT_SECRET_NAME.search(name):
        return False
    is_likely = _POSSIBLE_NAME.search(name) and _LONG_KEY.fullmatch(value) and not _POINTING_NAME.search(name)
    return bool(
        _PASSWORD_NAME.search(name) or ((_SECRET_NAME.search(name) or is_likely) and not _PATH.fullmatch(value))
    )


def without_secrets(text: str, instead: str = WITHHELD) -> str:
    parts, done = [], 0
    for start, end in _spans(text):
        parts += [text[done:start], instead] if start >= done else []
        done = max(done, end)
    return "".join([*parts, text[done:]])


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def shareable(values: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings with only the names of its variables. One that an earlier release stored may hold secrets."""

    def cleaned(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: cleaned(each, f"{key}.{name}") for name, each in value.items()}
        if isinstance(value, list):
            return [cleaned(each, key) for each in value]
        if key.startswith(".env.vars.") or (isinstance(value, str) and _is_password(key, value)):
            return WITHHELD
        return without_secrets(value) if isinstance(value, str) else value

    return dict(cleaned(values, ""))


def written_secrets(values: Mapping[str, Any]) -> list[Problem]:
    """One problem for each setting that looks like a secret, with what to write instead. None repeats the secret."""
    named = list((values.get("env") or {}).get("secrets") or [])
    problems = []
    for key, text in _texts(values, ""):
        name = key.rpartition(".")[2]
        if WITHHELD in text:
            advice = f"is {WITHHELD} in this copy of the job. Write its value, or use job.yaml in the run's folder."
        elif key.startswith("env.vars.") and is_secret(name, text):
            named.append(name)
            advice = _instead(f"Remove it, run `export {name}=...` in your shell", named)
        elif key.startswith("env.pip.") and secrets_in(text):
            named.append(name := "PIP_TOKEN" if "PIP_TOKEN" not in named else f"PIP_TOKEN_{name}")
            line = without_secrets(text, f"${{{name}}}")
            advice = _instead(f"Change it to `{line}`, run `export {name}=...` in your shell", named)
        elif secrets_in(text) or _is_password(key, text):
            advice = _instead("Remove it, have your code read a variable, export that in your shell", [*named, "NAME"])
        else:
            continue
        problems.append(Problem(advice, key))
    return problems


def _instead(steps: str, names: list[str]) -> str:
    line = f"secrets: [{', '.join(dict.fromkeys(names))}]"
    return f"looks like a secret, and would be saved with the run. {steps}, and write `{line}` under `env:`."


def _is_password(key: str, text: str) -> bool:
    return bool(_PASSWORD_NAME.search(key.upper())) and _is_value(text)


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(each, f"{key}.{name}" if key else str(name))
