"""Tell a secret from a setting. A job is saved with its run, so it may name secrets but not hold them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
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

_SECRET_FILE = re.compile(
    r"\.env(rc|[._-].*)?|.*\.env|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|htpasswd|s3cfg|boto|databrickscfg)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(key|p12|pfx|jks|keystore|ppk|keytab|kdbx)|kaggle\.json|kubeconfig"
    r"|(.*[._-])?(credentials?|secrets?|accesskeys)(\.(json|ya?ml|toml|ini|cfg|conf|csv|txt))?"
    r"|((hf|api|auth|access|wandb)[_-]|\.)?token(\.txt)?|.*api[_-]?key(\.txt)?",
    re.IGNORECASE,
)
_SECRET_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", ".secrets", ".mlflow"}
_EXAMPLES = (".example", ".sample", ".template", ".dist")
_SETTINGS_FILES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".sh")
_ASSIGNMENT = re.compile(r"(?<![\w$-])([A-Za-z][\w-]{0,60})[\"']? *[:=] *[\"']?([^\s\"',$\[{(<][^\s\"',]*)")
_VARIABLE = re.compile(r"\$\{(?P<braced>[A-Za-z_]\w*)\}|\$?(?P<bare>[A-Za-z_]\w*)", re.ASCII)
_SEARCHED_BYTES = 1 << 20


def is_named_as_secret(path: Path) -> bool:
    """A folder named `secrets` or `token` may be a package, so there only the tools' own folders count."""
    return path.name in _SECRET_FOLDERS if path.is_dir() else is_secret_file_name(path.name)


def is_secret_file_name(name: str) -> bool:
    return bool(_SECRET_FILE.fullmatch(name)) and not name.endswith(_EXAMPLES)


def holds_secrets(name: str, content: bytes, known: Iterable[str]) -> bool:
    """Whether a file has one of the `known` values or an issued token, or is a settings file with a password."""
    text = content[:_SEARCHED_BYTES].decode(errors="replace")
    if any(os.fsencode(value) in content for value in known if len(value) >= 8) or any(
        map(_is_issued, _ISSUED.findall(text))
    ):
        return True
    is_settings = name.endswith(_SETTINGS_FILES)
    # Code and manuals show addresses with made-up passwords.
    passwords = (each["login"].partition(":")[2] for each in _ADDRESS.finditer(text))
    if any(_RANDOM.search(each) or (is_settings and each[:1].isalnum()) for each in passwords):
        return True
    pairs = _ASSIGNMENT.findall(text) if is_settings else []
    # A vocabulary gives the word `password` a number, and a tokenizer's settings name tokens.
    return any(
        is_secret_throughout(key.replace("-", "_"), value)
        and not (_NUMBER.fullmatch(value) or value == "null")
        and (_SURE_NAME.search(key.upper()) or _RANDOM.search(value))
        for key, value in pairs
    )


def _is_issued(token: str) -> bool:
    """And not a stand-in for one, such as hf_xxxx, or a parser's mention of a key's first line."""
    return bool(re.search(r"[A-Za-z0-9+/]{60}", token[:400]) if token.startswith("-") else len(set(token)) > 12)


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


def secret_names(values: Mapping[str, Any]) -> list[str]:
    """The variables that a job's settings name as secret. They travel from the user's shell, and are masked."""
    named = [*((values.get("env") or {}).get("secrets") or ()), values.get("notify")]
    return list(dict.fromkeys(filter(None, named)))


def webhook_variable(value: Any) -> str | None:
    """The name in `notify`. Whatever else is there may be the address, so the refusal does not repeat it."""
    if value is None:
        return None
    if isinstance(value, str) and (found := _VARIABLE.fullmatch(value)):
        return found["braced"] or found["bare"]
    raise ValueError(
        "takes the name of a variable, as a webhook's address is a secret and would be saved with the run. "
        "Run `export SLACK_WEBHOOK=...` in your shell, and write `notify: SLACK_WEBHOOK`."
    )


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
        elif key == f"env.vars.{values.get('notify')}":
            advice = f"is the address of `notify`, a secret. Remove it, and run `export {name}=...` in your shell."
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
