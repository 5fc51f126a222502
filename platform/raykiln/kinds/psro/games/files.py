"""Games that are read from a file. Its content goes with the settings to the workers, and into the saved model."""

from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.spec.encoding import sniff_encoding
from raykiln.spec.files import RELATIVE_PATHS

_MOST_BYTES = 20_000_000


class SelfContained(GameSettings):
    """Settings that need no file."""

    content: str | None = None


def content_of(settings: GameSettings) -> str | None:
    whole = self_contained(settings)
    return whole.content if isinstance(whole, SelfContained) else None


def self_contained(settings: GameSettings) -> GameSettings:
    if not settings.file or (isinstance(settings, SelfContained) and settings.content is not None):
        return settings
    path, key = Path(settings.file), f"game.params.{settings.file_parameter}"
    if not path.is_file():
        raise InputError.at(key, f"there is no file {path}. {RELATIVE_PATHS}")
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError.at(key, f"{path} cannot be read: {error.strerror}. Change its permissions.") from None
    if len(raw) > _MOST_BYTES:
        raise InputError.at(key, f"{path} has more than {_MOST_BYTES:,} bytes. Use a smaller game.")
    # Only names can be in another encoding, and they change no payoff.
    return SelfContained(**dict(settings) | {"content": raw.decode(sniff_encoding(raw[:64]), errors="replace")})
