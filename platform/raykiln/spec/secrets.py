"""Tell a secret from a setting. A job is saved with its run, so it may name secrets but not hold them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from raykiln.errors import Problem

WITHHELD = "(withheld)"
"""Stands for a value in a copy of a job that others may see."""

_ADDRESS = re.compile(r"(?<![\w+.-])(?P<scheme>[\w+.-]+)://(?P<login>[^/\s]*)@(?P<host>[\w.-]*)")
_NAMING_HOSTS = ("bitbucket.org", "dev.azure.com")
"""Their clone addresses have a user's name before the @."""
_KEYWORD = r"password|passwd|secret|token|(?:api|access|account|secret)[_-]?key"
_PLACES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![^\s?&;])(?:[\w.-]{{0,40}}(?:{_KEYWORD})|pwd|sig|(?:x-amz-|x-goog-)?signature)=([^&;\s]+)",
        rf"(?<!\S)--[\w-]{{0,40}}(?:{_KEYWORD}) +([^\s-]\S*)",
        rf"[\"'][\w-]{{0,40}}(?:{_KEYWORD})[\"']: *[\"']([^\"']+)",
        r"authorization\W{1,4}(?:basic|bearer|token) +(\S+)",
        r"://[\w.-]+:(?!\d+[/?#]|\$)([^\s@:/]*/[^\s@:]{0,200})@",  # A password with a bare slash.
        r"^(?!mailto:)[\w.-]+:([^\s@/]+)@(?!sha256:)[\w.-]+[:(]",  # A login with no scheme, as for a proxy.
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})",
    )
]
"""The group of each is a secret, by what stands around it."""
_ISSUED = re.compile(
    r"(?<![\w/.-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|AIza[\w-]{35}"
    r"|sk-(?=[\w-]{0,60}\d)[\w-]{32,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|Bearer [\w.~+/=-]{16,}"
    r"|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*)"
)
"""The shapes that services give their tokens."""

# A name may be sure to hold a secret, likely to, or only able to. The less sure it is, the more its value must show.
_SURE_NAME = re.compile(r"PASSWORD|PASSWD|PASSPHRASE|(_PWD?|(DB|PG|SSH)_?PASS|API_?KEYS?)$")
_LIKELY_NAME = re.compile(
    r"(SECRET|TOKEN|(^|_)(PASS|PAT|CREDS|CREDENTIALS?|AUTHORIZATION)"
    r"|(SECRET|ACCESS|PRIVATE|ACCOUNT|SIGNING|ENCRYPTION|LICENSE|MASTER|AUTH|APP|CLIENT|SERVICE)_?KEY(_ID|_BASE)?)$"
)
_POSSIBLE_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|AUTH)S?(_|$)")
_OTHER_NAME = re.compile(
    r"_(FILE|PATH|DIR|NAME|ARN|LENGTH|COMMAND)$"
    r"|(^|_)((PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP)_TOKEN|(FOR|BACK)WARD_PASS|PULL_SECRET|(CACHE|PUBLIC)_KEY)$"
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9+])(?=[A-Za-z+]*\d)(?=[\d+]*[A-Za-z])[A-Za-z0-9+]{16,}")
_NO_VALUE = re.compile(r"\d?|true|false|yes|no|on|off|none|\$\{\w+\}|<\S{0,30}>|\[[A-Z]+\]|\*+", re.IGNORECASE)
_NUMBER = re.compile(r"[\d_.e+-]{1,15}")
_PATH = re.compile(r"(~|\.\.?|\$\{?HOME\}?)/.*|(?![A-Za-z0-9+/]{40,}=*$)/.*|[\w./-]+\.(json|pem|key|crt|p12|txt|ya?ml)")
"""A key in base64 may start with a slash too."""


def secrets_in(text: str) -> list[str]:
    """The passwords and tokens that a text holds, as they are written and as they are meant."""
    written = (text[start:end] for start, end in _spans(text))
    return [form for each in written for form in dict.fromkeys((each, unquote(each)))]


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [*map(_span_in_login, _ADDRESS.finditer(text)), *(each.span() for each in _ISSUED.finditer(text))]
    for found in (each for pattern in _PLACES for each in pattern.finditer(text)):
        # As in max_token=30, or token=/run/secrets/hub.
        if "passw" in found[0].lower() or not (_NUMBER.fullmatch(found[1]) or _PATH.fullmatch(found[1])):
            spans.append(found.span(1))
    return sorted((start, end) for start, end in spans if not _NO_VALUE.fullmatch(text[start:end]))


def _span_in_login(address: re.Match[str]) -> tuple[int, int]:
    (start, end), (user, _, password) = address.span("login"), address["login"].partition(":")
    if password and password != "x-oauth-basic":
        return end - len(password), end
    # Over HTTP a login with no password is a token. Elsewhere, as in ssh://git@host, it is a name.
    is_name = user == "git" or (address["host"] in _NAMING_HOSTS and not _RANDOM.search(user))
    return start, start + len(user) * (address["scheme"].lower().endswith(("http", "https")) and not is_name)


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable's name or its value says that it is one."""
    return is_secret_throughout(name, value) or bool(secrets_in(value))


def is_secret_throughout(name: str, value: str) -> bool:
    name = name.upper()
    if _NO_VALUE.fullmatch(value) or _OTHER_NAME.search(name):
        return False
    if _SURE_NAME.search(name):
        return True
    if _NUMBER.fullmatch(value) or _PATH.fullmatch(value):
        return False
    return bool(_LIKELY_NAME.search(name) or (_POSSIBLE_NAME.search(name) and _RANDOM.search(value)))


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
    """For a setting that is no variable. A game's `secret` may be a word to guess."""
    name = key.rpartition(".")[2]
    return is_secret_throughout(name, text) and (name not in ("secret", "token") or bool(_RANDOM.search(text)))


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(each, f"{key}.{name}" if key else str(name))
