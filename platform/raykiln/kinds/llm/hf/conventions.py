"""What a Hugging Face folder says beside its tokenizer: special tokens, chat templates and generation settings.

Where its files disagree, the one that `transformers` would follow wins.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from raykiln.errors import InputError
from raykiln.storage.store import Store

CONVENTIONS_FILE = "conventions.json"
"""All of it in one file, as a run and the cache keep it."""
CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_TEMPLATE_FILE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"
TOOL_TEMPLATE_FILE = f"{_MORE_TEMPLATES}/tool_use.jinja"
HUB_FILES = (CONFIG_FILE, GENERATION_FILE, TOKENIZER_CONFIG_FILE, _SPECIAL_TOKENS_FILE, _TEMPLATE_FILE)

_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OLDER_GENERATION_KEYS = (
    *_ID_KEYS,
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "num_beams", "min_length", "max_length"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
"""Models from before generation_config.json keep these in config.json."""
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Conventions:
    """Empty for the tokenizers that Raykiln makes itself."""

    tokenizer: dict[str, Any] = field(default_factory=dict)
    """As tokenizer_config.json, with the special tokens and the chat templates of the other files put in."""
    generation: dict[str, Any] = field(default_factory=dict)
    """As generation_config.json."""
    ids: dict[str, Any] = field(default_factory=dict)
    """The start, end and padding ids of config.json."""

    @classmethod
    def read(cls, folder: Store) -> "Conventions":
        if saved := _settings(folder, CONVENTIONS_FILE):
            return cls(saved.get("tokenizer", {}), saved.get("generation", {}), saved.get("ids", {}))
        # The folder of a lone tokenizer.json may hold some other program's config.json.
        config = config if "model_type" in (config := _settings(folder, CONFIG_FILE)) else {}
        tokenizer = _settings(folder, TOKENIZER_CONFIG_FILE)
        if "added_tokens_decoder" not in tokenizer:
            for key, token in _settings(folder, _SPECIAL_TOKENS_FILE).items():
                tokenizer[key] = [*map(_labelled, token)] if isinstance(token, list) else _labelled(token)
        if templates := _templates(folder):
            named = [{"name": name, "template": template} for name, template in templates.items()]
            tokenizer["chat_template"] = templates["default"] if list(templates) == ["default"] else named
        older = {key: config[key] for key in _OLDER_GENERATION_KEYS if config.get(key) is not None}
        generation, ids = _settings(folder, GENERATION_FILE), {key: config[key] for key in _ID_KEYS if key in config}
        for name, settings in ((GENERATION_FILE, generation), (CONFIG_FILE, ids)):
            for key in _ID_KEYS:
                if any(type(each) is not int for each in as_ids(settings.get(key))):
                    raise InputError(f"{folder / name} sets {key} to {settings[key]!r}. Give a token's id there.")
        added = tokenizer.get("added_tokens_decoder") or {}
        if not isinstance(added, dict) or not all(
            key.isdecimal() and isinstance(each, dict) and "content" in each for key, each in added.items()
        ):
            raise InputError(f"{folder / TOKENIZER_CONFIG_FILE} has a damaged added_tokens_decoder. Fetch it again.")
        return cls(tokenizer, generation or older, ids)

    def write(self, folder: Store) -> None:
        if self != Conventions():
            folder.write_json(CONVENTIONS_FILE, asdict(self))

    def over(self, usual: "Conventions") -> "Conventions":
        return Conventions(
            self.tokenizer or usual.tokenizer, self.generation or usual.generation, self.ids or usual.ids
        )

    def special_tokens(self) -> dict[str, str]:
        """The text of each by its name, such as `eos_token`."""
        named = {key: value for key, value in self.tokenizer.items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str) and text}

    def model_ids(self, key: str) -> list[int]:
        """Those that generation takes for `bos_token_id` or `eos_token_id`."""
        return as_ids(self.generation.get(key)) or as_ids(self.ids.get(key))

    @property
    def chat_template(self) -> str | None:
        return self.template("default")

    def template(self, name: str) -> str | None:
        given = self.tokenizer.get("chat_template")
        named = {each.get("name"): each.get("template") for each in given} if isinstance(given, list) else given
        return named.get(name) if isinstance(named, dict) else named


def as_ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def convention_files(folder: Store) -> list[str]:
    """The files in the folder that `Conventions.read` looks at."""
    more = [f"{_MORE_TEMPLATES}/{name}" for name in (folder / _MORE_TEMPLATES).names() if name.endswith(".jinja")]
    return [name for name in (CONVENTIONS_FILE, *HUB_FILES) if folder.exists(name)] + more


def _settings(folder: Store, name: str) -> dict[str, Any]:
    try:
        return {**folder.read_json(name)} if folder.exists(name) else {}
    except (ValueError, TypeError, RecursionError, IsADirectoryError):
        raise InputError(f"{folder / name} is damaged: it holds no JSON object. Restore it from a copy.") from None


def _labelled(token: Any) -> Any:
    """tokenizer_config.json takes a token as an object only with this label."""
    return {"__type": "AddedToken", **token} if isinstance(token, dict) and "content" in token else token


def _templates(folder: Store) -> dict[str, str]:
    templates = {}
    for name in convention_files(folder):
        if name.endswith(".jinja"):
            label = "default" if name == _TEMPLATE_FILE else name.partition("/")[2].removesuffix(".jinja")
            try:
                templates[label] = folder.read(name).decode().replace("\r\n", "\n")
            except UnicodeError:
                raise InputError(f"{folder / name} is not UTF-8 text. Save it as UTF-8.") from None
    return templates
