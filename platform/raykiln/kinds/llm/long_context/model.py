"""The model of an `llm.long-context` run: a base, and the settings with which it reads."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import pandas as pd

from raykiln.errors import InputError
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.long_context.answering import Answered, answer, best_chunks, mean_scores, score_chunks
from raykiln.kinds.llm.long_context.prompts import Prompter
from raykiln.kinds.llm.long_context.questions import Question, long_answers, questions_in
from raykiln.kinds.llm.long_context.reader import Reader
from raykiln.kinds.llm.long_context.settings import Method
from raykiln.kinds.llm.long_context.worker import DTYPES, Worker
from raykiln.runs.trained import read_description
from raykiln.sdk import Column, Model, Store, TableFormat, current_gpu, read_chunks, with_changes

logger = logging.getLogger(__name__)

_FILE = "long_context.json"
_EVALUATED = ("exact_match", "answer_loss", "contains_answer")

Changes = dict[str, Any] | None


def write_model(folder: Store, base: Base, method: Method, columns: list[str], *, with_files: bool = False) -> None:
    base.write(folder, with_files=with_files)
    folder.write_json(_FILE, {"method": method.model_dump(mode="json"), "columns": columns})


class LongContextModel(Model):
    BATCH_ROWS = 64
    REGISTERED_AS_SAVED = True

    def __init__(self, base: Base, method: Method, columns: list[str]) -> None:
        """`columns` are those of the document, the question and the answer."""
        self.base, self.method, self.columns = base, method, columns
        self._config, self._coder = base.config(), base.coder()
        self._reader = Reader(base.network(dtype=DTYPES[method.precision]))

    def predict(
        self,
        batch: pd.DataFrame,
        *,
        document_field: Column | None = None,
        question_field: Column | None = None,
        window: int | None = None,
        chunks: Changes = None,
        eviction: Changes = None,
        prompt: Changes = None,
        answers: Changes = None,
    ) -> dict[str, list[str]]:
        method = self._changed(window=window, chunks=chunks, eviction=eviction, prompt=prompt, answers=answers)
        prompter = Prompter(self._config, self._coder, method)
        questions = questions_in(batch, prompter, *self._named(document_field, question_field, None)[:2])
        found = self._answer(questions, prompter, method)
        return {
            "prediction": [each.reply.text for each in found],
            "passages": [json.dumps(each.passages, ensure_ascii=False) for each in found],
            "spans": [json.dumps(each.characters) for each in found],
        }

    def evaluate(
        self,
        batches: Iterable[pd.DataFrame],
        *,
        document_field: Column | None = None,
        question_field: Column | None = None,
        answer_field: Column | None = None,
        window: int | None = None,
        chunks: Changes = None,
        eviction: Changes = None,
        prompt: Changes = None,
        answers: Changes = None,
    ) -> Mapping[str, float]:
        method = self._changed(window=window, chunks=chunks, eviction=eviction, prompt=prompt, answers=answers)
        prompter, rows = Prompter(self._config, self._coder, method), []
        for batch in batches:
            questions = questions_in(batch, prompter, *self._named(document_field, question_field, answer_field))
            for warning in long_answers(questions, prompter.answer_tokens):
                logger.warning("%s", warning)
            rows += [each.scores() for each in self._answer(questions, prompter, method)]
        if not rows:
            raise InputError("There are no rows to score. Give a table that has some.")
        scores = mean_scores(rows)
        return {name: scores[name] for name in _EVALUATED}

    def _answer(self, questions: list[Question], prompter: Prompter, method: Method) -> list[Answered]:
        worker = Worker(self.base, method, prompter.window, prompter.head, (self._reader, self._coder))
        scores = score_chunks(questions, worker, _in_this_process)
        keep, evicts = method.chunks.keep, method.eviction.is_on
        choices = [best_chunks(*each, keep, evicts=evicts) for each in zip(questions, scores, strict=True)]
        return answer(questions, {"method": choices}, worker, prompter.gap, _in_this_process)["method"]

    def _changed(self, **changes: Any) -> Method:
        given = {key: value for key, value in changes.items() if value is not None}
        return with_changes(Method, self.method.model_dump(mode="json"), given)

    def _named(self, *given: str | None) -> list[str]:
        return [name or usual for name, usual in zip(given, self.columns, strict=True)]

    def read(
        self,
        file: Path,
        document_field: Column | None = None,
        question_field: Column | None = None,
        answer_field: Column | None = None,
        **table: Any,
    ) -> Iterator[pd.DataFrame]:
        names = self._named(document_field, question_field, answer_field)
        return read_chunks(file, TableFormat(**table), rows=self.BATCH_ROWS, types=dict.fromkeys(names, "text"))

    def example(self) -> pd.DataFrame:
        document, question, _ = self.columns
        return pd.DataFrame({document: ["The key is under the mat."], question: ["Where is the key?"]})

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self._reader.network.to(gpu)

    def save(self, folder: Store) -> None:
        write_model(folder, self.base, self.method, self.columns, with_files=True)

    @classmethod
    def load(cls, folder: Store) -> Self:
        method, columns = read_description(folder, _FILE, lambda each: (Method(**each["method"]), each["columns"]))
        return cls(Base.read(folder), method, columns)


def _in_this_process(function: Callable[[Any], Any], items: Iterable[Any], name: str) -> list[Any]:
    """Inside another kind's run, `sdk.map` would send the loaded network to its workers."""
    return [function(item) for item in items]
