"""Frozen models of `transformers` that turn a text or an image into a vector of length 1."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from raykiln import sdk
from raykiln.kinds.causal.ate.roles import Roles, image_files

_CHUNK, _WINDOWS_AT_ONCE, _MOST_TOKENS = 32, 32, 256


class Encoder:
    def __init__(self, location: str, medium: str) -> None:
        """`medium` is text or images."""
        self.location, self.medium = location, medium
        self.device: torch.device | None = None
        """None stands for the worker's."""

    @functools.cached_property
    def parts(self) -> tuple[Any, Any]:
        """The network, and what prepares its input."""
        with _quiet() as library, _on_this_machine(self.location) as folder:
            reader = library.AutoTokenizer if self.medium == "text" else library.AutoProcessor
            try:
                network = library.AutoModel.from_pretrained(
                    folder, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
                )
                prepare = reader.from_pretrained(folder, trust_remote_code=False)
            except (OSError, ValueError, ImportError) as error:
                raise self._unfit(" ".join(str(error).split())[:200]) from None
        if network.main_input_name != ("input_ids" if self.medium == "text" else "pixel_values"):
            raise self._unfit(f"it takes {network.main_input_name}")
        return (
            network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network
        ).eval(), prepare

    def loaded(self) -> Self:
        """On the CPU, and now, while its folder is still there."""
        self.device = self.parts[0].device
        return self

    def _unfit(self, cause: str) -> sdk.InputError:
        advice = "Name an encoder of that sort, with weights in safetensors and no code of its own."
        return sdk.InputError(f"{self.location} cannot embed {self.medium}: {cause.rstrip('.')}. {advice}")

    @torch.no_grad()
    def __call__(self, items: Sequence[Any]) -> np.ndarray:
        network = self.parts[0].to(self.device or sdk.worker_device())
        found = self._texts(network, items) if self.medium == "text" else self._images(network, items)
        return torch.nn.functional.normalize(found).numpy()

    def _texts(self, network: Any, texts: Sequence[str]) -> torch.Tensor:
        """The sum over all the tokens. A long text is read in several windows, as its end may hold the confounder."""
        tokenizer = self.parts[1]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        windows = {
            "truncation": True,
            "max_length": min(_MOST_TOKENS, tokenizer.model_max_length),
            "return_overflowing_tokens": True,
        }
        found = tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt", **windows)
        sums = []
        for ids, mask in zip(
            *(found[key].split(_WINDOWS_AT_ONCE) for key in ("input_ids", "attention_mask")), strict=True
        ):
            states = network(input_ids=ids.to(network.device), attention_mask=mask.to(network.device))
            sums.append((states.last_hidden_state.cpu() * mask[..., None]).sum(1))
        return torch.zeros(len(texts), sums[0].shape[1]).index_add(
            0, found["overflow_to_sample_mapping"], torch.cat(sums)
        )

    def _images(self, network: Any, files: Sequence[Path]) -> torch.Tensor:
        prepared = (self.parts[1](images=sdk.as_rgb(sdk.open_image(each)), return_tensors="pt") for each in files)
        states = network(torch.cat([each["pixel_values"] for each in prepared]).to(network.device)).last_hidden_state
        return (states.mean((2, 3)) if states.ndim == 4 else states.mean(1)).cpu()

    def save(self, folder: sdk.Store) -> str | None:
        """A hub's model stays there, and its id is returned. Any other is copied, as its folder may not last."""
        if sdk.is_hub_id(self.location):
            return self.location
        with _quiet(), tempfile.TemporaryDirectory(prefix="raykiln-encoder-") as scratch:
            for each in self.parts:
                each.save_pretrained(scratch)
            folder.copy_from(sdk.Store(Path(scratch)))
        return None


@contextlib.contextmanager
def _quiet() -> Iterator[Any]:
    """`transformers`, without its progress bars."""
    sdk.require_extra("The encoder", "causal", "transformers")
    import transformers

    logs = transformers.utils.logging
    with contextlib.ExitStack() as undo:
        undo.callback(logs.enable_progress_bar if logs.is_progress_bar_enabled() else logs.disable_progress_bar)
        logs.disable_progress_bar()
        yield transformers


@contextlib.contextmanager
def _on_this_machine(location: str) -> Iterator[Path]:
    with sdk.model_files(location) as files, tempfile.TemporaryDirectory(prefix="raykiln-encoder-") as scratch:
        if files.remote:
            sdk.Store(Path(scratch)).copy_from(files)
        yield Path(scratch) if files.remote else files.root


def _in_chunks(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]


def _embed(location: str, medium: str, items: Sequence[Any]) -> np.ndarray:
    return np.concatenate(sdk.map(Encoder(location, medium), _in_chunks(items), name="embed"))


def embeddings(frame: pd.DataFrame, roles: Roles, encoders: dict[str, Encoder], *, staged: bool) -> list[np.ndarray]:
    """An array for each column of text or images. Each distinct cell is embedded once. An empty one is zeros."""
    found = []
    for medium, name in [*(("text", each) for each in roles.text), *(("images", each) for each in roles.images)]:
        cells: Any = sdk.labels(frame, name, allow_empty=True) if medium == "text" else image_files(frame, name)
        # Texts of like length share a chunk, which then needs little padding.
        items, encoder = sorted(filter(None, set(cells)), key=lambda each: (len(str(each)), each)), encoders[medium]
        if staged:
            vectors = sdk.stage("embed", _embed, encoder.location, medium, items)
        else:
            vectors = np.concatenate([*map(encoder, _in_chunks(items))]) if items else np.zeros((0, 1), np.float32)
        place = {each: index for index, each in enumerate(items)}
        found.append(
            np.vstack([vectors, np.zeros_like(vectors, shape=vectors.shape[1])])[
                [place.get(each, -1) for each in cells]
            ]
        )
    return found
