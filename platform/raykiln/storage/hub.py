"""One commit of a model or a data set on the Hugging Face hub. Importing this imports nothing heavy."""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.offline import silence_telemetry
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

RepoType = Literal["model", "dataset"]

_PRIVATE = "A private one needs HF_TOKEN, and in a job `env: {secrets: [HF_TOKEN]}`."
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.-]*(/\w[\w.-]*)*)?", re.ASCII)
"""owner/name, and after an @ a branch, a tag or a commit."""


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str
    """A commit, once `at` has returned."""
    type: RepoType
    setting: str
    """The job's key that its errors name, if any."""

    @classmethod
    def at(cls, text: str, type: RepoType, setting: str = "") -> "HubRepo":
        """`text` is `name` or `name@revision`. With a whole commit id, the hub is not asked."""
        silence_telemetry()
        name, _, revision = text.partition("@")
        repo = cls(name, revision or "main", type, setting)
        with repo.explaining():
            return replace(repo, revision=repo._commit())

    def _commit(self) -> str:
        from huggingface_hub import HfApi, constants, errors

        api = HfApi()
        # `resolve_revision` takes no time-out, and would wait for ever for a hub that stays silent.
        api.repo_info = functools.partial(api.repo_info, timeout=constants.HF_HUB_ETAG_TIMEOUT)  # type: ignore[method-assign]
        resolve = functools.partial(api.resolve_revision, self.name, repo_type=self.type, revision=self.revision)
        try:
            return resolve().resolved
        except errors.HfHubHTTPError as refusal:
            # A private model may have been downloaded with a token that the job lacks.
            with contextlib.suppress(errors.RevisionResolutionError):
                commit = resolve(local_files_only=True).resolved
                words = "The hub answered HTTP %d for %s, so the commit that this machine saw last is used."
                logger.warning(words, _status(refusal), self)
                return commit
            raise

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}"

    @property
    def cache_key(self) -> str:
        return hashlib.sha256(f"{self.type} {self}".encode()).hexdigest()[:32]

    def fetch(self, file: str) -> Store | None:
        """The folder on this machine that now has the file, or None if the commit has no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        known = try_to_load_from_cache(self.name, file, repo_type=self.type, revision=self.revision)
        if not isinstance(known, str | None):
            return None  # The hub has said so before.
        with self.explaining():
            try:
                return Store(Path(hf_hub_download(self.name, file, repo_type=self.type, revision=self.revision)).parent)
            except EntryNotFoundError as error:
                # The client has this class for a dead network too, and a mirror's 404 lacks the hub's own header.
                if 404 in map(_status, _causes(error)):
                    return None
                raise

    def fetch_extra(self, file: str) -> Store | None:
        """For a file that many repositories lack. In offline mode, what was downloaded is taken to be all of it."""
        from huggingface_hub import is_offline_mode

        with contextlib.suppress(*[ServiceError] * is_offline_mode()):
            return self.fetch(file)
        return None

    def fetch_all(self, endings: Iterable[str]) -> Store:
        from huggingface_hub import snapshot_download

        wanted = [f"*{each}" for each in endings]
        with self.explaining():
            folder = snapshot_download(self.name, repo_type=self.type, revision=self.revision, allow_patterns=wanted)
        return Store(Path(folder))

    def require(self, file: str, advice: str) -> Store:
        if (folder := self.fetch(file)) is None:
            raise InputError.at(self.setting, f"{self} has no {file}. {advice}")
        return folder

    @contextlib.contextmanager
    def explaining(self, advice: str = "Check the name.") -> Iterator[None]:
        """A hub that does not answer is a ServiceError. One that says no is an InputError."""
        try:
            yield
        except RaykilnError:
            raise
        except Exception as error:  # The clients let through the errors of their HTTP library and of Arrow.
            raise self._explained(error, advice) from None

    def unreachable(self, cause: str) -> ServiceError:
        from huggingface_hub import constants, is_offline_mode

        if is_offline_mode():
            return ServiceError(f"{self} is not downloaded, and HF_HUB_OFFLINE is set. Unset it, or download it first.")
        host = constants.ENDPOINT.rpartition("@")[2]
        advice = "Check the network, any proxy and HF_ENDPOINT, and then try again."
        return ServiceError(f"{self} is not downloaded, and the hub at {host} did not answer ({cause}). {advice}")

    def _explained(self, error: Exception, advice: str) -> RaykilnError:
        import httpx2
        from huggingface_hub import errors

        what = "data set" if self.type == "dataset" else "model"
        for cause in _causes(error):
            status = _status(cause)
            if isinstance(cause, errors.GatedRepoError):
                found = f"{self.name} is gated. Ask for access on its page on the hub. {_PRIVATE}"
            elif isinstance(cause, errors.RevisionNotFoundError):
                found = f"{self.name} has no revision {self.revision}. Give a branch, a tag or a commit after the @."
            elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
                local = "" if self.type == "dataset" else " nothing on this machine, and"
                found = f"{self.name} is{local} no {what} that the hub shows. Check the name. {_PRIVATE}"
            elif status in (408, 429) or status >= 500:
                return self.unreachable(f"HTTP {status}")
            elif isinstance(cause, httpx2.TransportError | errors.FileMetadataError | ConnectionError | TimeoutError):
                return self.unreachable(type(cause).__name__)
            else:
                continue
            return InputError.at(self.setting, found)
        words = " ".join(str(error).split())[:300].rstrip(".")
        return InputError.at(self.setting, f"{self.name} cannot be loaded: {words}. {advice}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int:
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else 0
