"""Next-token prediction with a model that `transformers` computes."""

from collections.abc import Iterator

import torch

from raykiln.engines.gradient.task import Forward
from raykiln.kinds.llm.assembly import Assembly
from raykiln.kinds.llm.base import on_this_machine
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE, TOKENIZER_FILE
from raykiln.kinds.llm.hf.folder import write_description
from raykiln.kinds.llm.origin import DESCRIPTION
from raykiln.kinds.llm.pretrain.settings import PretrainJob
from raykiln.kinds.llm.pretrain.task import PretrainTask
from raykiln.runs.attempt import Attempt
from raykiln.storage.store import Store


class AnyTask(PretrainTask):
    def _hollow_model(self, attempt: Attempt[PretrainJob]) -> torch.nn.Module:
        job, reads = attempt.job, self._world.leads and not attempt.checkpoint
        self._files: Store = attempt.data[1].store
        folder = on_this_machine(self._files, weights=reads)
        self._assembly = Assembly(folder, job.model.allowed("model."), job.optimizer.blocks)
        if not attempt.checkpoint:
            self._assembly.load(self._world, job.seed)
        model = self._assembly.model
        if job.train.activation_checkpointing:
            model.recompute_layers()
        model.balance = getattr(model.network.config.get_text_config(), "router_aux_loss_coef", None) or 0.0
        return model

    def _plain_copy(self) -> torch.nn.Module:
        return self._assembly.plain_copy()

    def first_weights(self) -> Iterator[torch.Tensor]:
        return self._assembly.first_weights()

    def begin(self, forward: Forward) -> None:
        self._assembly.find_traits(forward, self._world)

    def describe_model(self, folder: Store) -> None:
        self._assembly.describe(folder)
        if not self._files.exists(TOKENIZER_FILE):
            config = self._files.read_json(CONFIG_FILE)
            write_description(folder / DESCRIPTION, config, self._shape, self._tokenizer, self._corpus.conventions)
