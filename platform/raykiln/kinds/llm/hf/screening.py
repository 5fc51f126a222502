"""Which files of a Hugging Face model are taken, and which only if the user asks. This imports nothing heavy."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, require_extra
from raykiln.kinds.llm.hf.conventions import (
    CONFIG_FILE,
    HUB_FILES,
    INDEX_FILE,
    TOKENIZER_FILE,
    TOOL_TEMPLATE_FILE,
    convention_files,
)
from raykiln.runs.trained import LABEL_FILE, WEIGHTS_FILE, read_label
from raykiln.spec.values import Settings
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store

LIBRARIES = ("torch", "transformers", "accelerate", "tokenizers")
VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_OLDER_TOKENIZER_FILES = (*VOCABULARY_FILES[1:], "merges.txt", "added_tokens.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_PICKLE_FILE, _PICKLE_INDEX_FILE = "pytorch_model.bin", "pytorch_model.bin.index.json"
_CODE_ENDINGS = (".py", ".tiktoken")


@dataclass(frozen=True)
class Allowed:
    code: bool = False
    pickle: bool = False
    prefix: str = ""
    """Of the keys that allow them: `model.`, nothing, or `--` for a command's options."""

    @classmethod
    def as_stored(cls, folder: Store) -> "Allowed":
        """For files that Raykiln wrote. It keeps a model's code only where the job trusted it."""
        names = read_label(folder).get("checksums", ()) if folder.exists(LABEL_FILE) else folder.files()
        return cls(code=any(name.endswith(".py") for name in names))

    def how(self, key: str) -> str:
        return f"add --{key.replace('_', '-')}" if self.prefix == "--" else f"set {self.prefix}{key} to true"

    def refusing_code(self, name: object) -> InputError:
        advice = f"Read that code, and if you trust it, {self.how('trust_remote_code')}."
        return InputError(f"{name} comes with Python code of its own, which loading it would run. {advice}")


NOTHING = Allowed(prefix="model.")


class Trust(Settings):
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, if it has any."""
    allow_pickle: bool = False
    """Read pickled weights (pytorch_model.bin), if the model has no safetensors."""

    def allowed(self, prefix: str) -> Allowed:
        return Allowed(self.trust_remote_code, self.allow_pickle, prefix)

    def with_trusted_files(self, files: dict[str, list[Path]], location: str | None) -> dict[str, list[Path]]:
        """A job's files, and those of a model's folder that travel only when they are allowed."""
        if not (location and os.path.isabs(location) and (folder := Store(Path(location))).exists(CONFIG_FILE)):
            return files
        names = code_files(folder) if self.trust_remote_code else []
        if self.allow_pickle and not has_safetensors(folder):
            names += [name for name in folder.names() if name.startswith("pytorch_model")]
        return files | {location: list(dict.fromkeys([*files.get(location, ()), *map(folder.path, names)]))}


def require_transformers(name: object) -> None:
    require_extra(name, "llm", *LIBRARIES)


def read_config(folder: Store, name: str = CONFIG_FILE) -> dict[str, Any]:
    try:
        config = {**folder.read_json(name)}
    except (ValueError, TypeError, RecursionError, IsADirectoryError):
        raise InputError(f"{folder / name} is damaged or incomplete. Fetch it again.") from None
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{folder / name} has no model_type. Give a model that `transformers` saved.")
    if config.get("quantization_config"):
        raise InputError(f"{folder / name} sets quantization_config. Give the model that is not quantised.")
    return config


def has_safetensors(folder: Store) -> bool:
    return folder.exists(WEIGHTS_FILE) or folder.exists(INDEX_FILE)


def weight_files(
    folder: Store, allowed: Allowed, name: object = "", has: Callable[[str], object] | None = None
) -> list[str]:
    """The one file, or an index and its files. As in `transformers`, other files in the folder do not count."""
    has, name = has or folder.exists, name or folder
    for single, index in ((WEIGHTS_FILE, INDEX_FILE), (_PICKLE_FILE, _PICKLE_INDEX_FILE)):
        if single == _PICKLE_FILE and not allowed.pickle:
            break
        if has(single):
            return [single]
        if has(index):
            parts = _indexed(folder, index, Path(single).suffix)
            if missing := next((each for each in parts if not has(each)), None):
                raise InputError(f"{name} has no {missing}, which its index names. Fetch it again.")
            return [index, *parts]
    if allowed.pickle:
        raise InputError(f"{name} has no {WEIGHTS_FILE} and no {_PICKLE_FILE}. Fetch its weights.")
    advice = f"If it has pickled weights, which can hold code, and you trust them, {allowed.how('allow_pickle')}."
    raise InputError(f"{name} has no {WEIGHTS_FILE}. Fetch it, or give a model in safetensors. {advice}")


def _indexed(folder: Store, index: str, ending: str) -> list[str]:
    try:
        names = sorted(set(folder.read_json(index)["weight_map"].values()))
        if names and all(Path(each).name == each and each.endswith(ending) for each in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"The index {folder / index} is damaged. Fetch it again.")


def code_files(folder: Store) -> list[str]:
    return [name for name in folder.names() if name.endswith(_CODE_ENDINGS)]


def description_files(folder: Store, allowed: Allowed) -> list[str]:
    """All but the weights: the config, the tokenizer, the chat templates and the generation settings."""
    tokenizer = [name for name in (TOKENIZER_FILE, *_OLDER_TOKENIZER_FILES, *_PROCESSOR_FILES) if folder.exists(name)]
    return [*convention_files(folder), *tokenizer, *(code_files(folder) if allowed.code else ())]


def download_description(repo: HubRepo, allowed: Allowed) -> Store:
    folder = repo.require(CONFIG_FILE, "Give a model for `transformers`.")
    more = _PROCESSOR_FILES if "vision_config" in read_config(folder) else ()
    for name in (
        *HUB_FILES,
        TOOL_TEMPLATE_FILE,
        *more,
        *(() if repo.fetch_extra(TOKENIZER_FILE) else _OLDER_TOKENIZER_FILES),
    ):
        repo.fetch_extra(name)
    if allowed.code:
        repo.fetch_all((*_CODE_ENDINGS, ".model"))
    return folder


def download_weights(repo: HubRepo, folder: Store, allowed: Allowed) -> None:
    either = (WEIGHTS_FILE, INDEX_FILE, _PICKLE_FILE) if allowed.pickle else (WEIGHTS_FILE,)
    weight_files(folder, allowed, repo, lambda name: (repo.fetch_extra if name in either else repo.fetch)(name))
