"""A job's `command`: split into words first, filled in second, and never given to a shell."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raykiln.errors import InputError

_PLACEHOLDER = re.compile(r"\{\{(?P<literal>[^\W\d][\w.-]*)\}\}|\{(?P<name>[^\W\d][\w.-]*)\}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_PYTHON = re.compile(r"python[\d.]*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
_TAKES_A_VALUE = re.compile(r"[-+][A-Za-z]*[oO][A-Za-z]*|--rcfile|--init-file")
_LAUNCHER = re.compile(
    r"(?:(?:uv|poetry|pixi) run )?(?P<name>torchrun|accelerate launch|deepspeed|mpirun|mpiexec|srun|horovodrun)( |$)"
    r"|python[\d.]* (-\w )*-m (?P<module>torch\.distributed\.(run|launch)|accelerate\.commands\.launch)( |$)"
)
_IN_A_FILE = "Put the steps in a file, and write `command: bash steps.sh`."


def _refuse(message: str) -> InputError:
    return InputError.at("command", message)


def split(command: str | Sequence[str]) -> list[str]:
    """The words, with their placeholders. It refuses what only a shell or a launcher would understand."""
    words = _words_of(command) if isinstance(command, str) else list(command)
    if not (words and words[0]):
        raise _refuse("is empty. Write the program and its arguments, as in `python train.py`.")
    if any("\0" in word for word in words):
        raise _refuse("holds a null character, which no argument can. Remove it.")
    if setting := re.match(r"([A-Za-z_]\w*)=", words[0]):
        raise _refuse(f"no shell runs it, so it cannot set {setting[1]}. Set that under env.vars.")
    if words[0] in ("cd", "source", "export"):
        raise _refuse(f"no shell runs it, so it cannot use {words[0]}. {_IN_A_FILE}")
    if words[0].endswith(".py") and "/" not in words[0]:
        raise _refuse(f"starts with {words[0]}, which is no program. Write `python {words[0]}`.")
    if found := _LAUNCHER.match(" ".join([os.path.basename(words[0]), *words[1:]])):
        script = next((word for word in words if word.endswith(".py")), "train.py")
        raise _refuse(
            f"Raykiln starts the ranks itself, and {found['name'] or found['module']} would start them all again on "
            f"each worker. Write `python {script} ...`, and give their number as resources.workers."
        )
    return words


def _words_of(command: str) -> list[str]:
    command = command.replace("\\\n", " ")
    try:
        words = shlex.split(command)
    except ValueError:
        raise _refuse("has a quote that is not closed, or ends with a backslash. Close or remove it.") from None
    bare = _QUOTED.sub("_", command)
    if operator := _OPERATOR.search(bare):
        raise _refuse(f"no shell runs it, so {operator[0]} would do nothing. {_IN_A_FILE} If it is text, quote it.")
    # A shell would also expand one between double quotes, unless that is meant for a shell that the command starts.
    seen = bare if _shell_text(words) else _QUOTED.sub(lambda each: each[0] * each[0].startswith('"'), command)
    if variable := _VARIABLE.search(seen.replace("\\$", "")):
        own = {"RAYKILN_CHECKPOINT_DIR": "{checkpoint_dir}", "RAYKILN_OUTPUT_DIR": "{output_dir}"}.get(variable[1])
        advice = f"Write {own}." if own else "Make it a parameter, or read it in the script."
        raise _refuse(f"no shell runs it, so ${variable[1]} is not replaced. {advice} If it is text, put it in '…'.")
    return words


def _shell_text(words: Sequence[str]) -> str:
    """What `sh -c` would run."""
    shells = (index for index, word in enumerate(words) if os.path.basename(word) in _SHELLS)
    return next(filter(None, (_text_after_options(iter(words[index + 1 :])) for index in shells)), "")


def _text_after_options(arguments: Iterator[str]) -> str:
    """-c may stand anywhere among a shell's options, as in `bash -eo pipefail -c`."""
    has_c = False
    for word in arguments:
        if not word.startswith(("-", "+")):
            return word if has_c else ""
        has_c |= re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", word) is not None
        if _TAKES_A_VALUE.fullmatch(word):
            next(arguments, None)
    return ""


def placeholders(words: Sequence[str]) -> list[str]:
    shell_text = _shell_text(words)
    found = ((word, each) for word in words for each in _PLACEHOLDER.finditer(word))
    return [each["name"] for word, each in found if each["name"] and not _is_shells(each, shell_text)]


def _is_shells(found: re.Match[str], shell_text: str) -> bool:
    """As `${HOME}` is."""
    return found.string == shell_text and found.string[: found.start()].endswith("$")


def named_values(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted name, the sections too."""
    named: dict[str, Any] = {}
    for name, value in values.items():
        named |= {prefix + name: value} | (named_values(value, f"{prefix}{name}.") if isinstance(value, dict) else {})
    return named


def fill(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """A value is never split or read again. Only a list that is a whole word gives one word for each item."""
    filled, shell_text = [], _shell_text(words)

    def replacement(found: re.Match[str]) -> str:
        if _is_shells(found, shell_text):
            return found[0]
        if found["literal"]:
            return f"{{{found['literal']}}}"
        text = _as_argument(found["name"], values[found["name"]])
        if found.string == shell_text and shlex.quote(text) != text:
            advice = f"""Pass it as an argument: `sh -c '... "$1"' sh {found[0]}`."""
            raise _refuse(f"the shell that it starts would read the value of {found[0]} as code. {advice}")
        return text

    for word in words:
        whole = _PLACEHOLDER.fullmatch(word)
        if whole and word != shell_text and isinstance(items := values.get(whole["name"]), list):
            filled += [_as_argument(whole["name"], item) for item in items]
        else:
            filled.append(_PLACEHOLDER.sub(replacement, word))
    return filled


def _as_argument(name: str, value: Any) -> str:
    if value is None:
        raise InputError.at(f"params.{name}", 'has no value. Give one; "" is an empty argument, and [] is none.')
    if isinstance(value, str) and "\0" in value:
        raise InputError.at(f"params.{name}", "holds a null character, which no argument can. Remove it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def script_in(words: Sequence[str]) -> str | None:
    """The relative path of the file that the command runs, where that is plain to see."""
    program, *rest = words
    if "/" in program and not os.path.isabs(program):
        script = program
    elif _PYTHON.fullmatch(os.path.basename(program)) or os.path.basename(program) in _SHELLS:
        script = next((word for word in rest if word not in ("-u", "-B", "-O", "-e", "-x")), "-")
    else:
        return None
    is_plain = not (script.startswith("-") or os.path.isabs(script) or placeholders([script]))
    return os.path.normpath(script) if is_plain else None
