"""A language model in MLflow's registry: prompts in, continuations out."""

from typing import Any

import pandas

from raykiln.kinds import Served
from raykiln.kinds.llm.trained import LanguageModel


def serve(model: LanguageModel) -> Served:
    def predict(inputs: Any, **params: Any) -> list[str]:
        return [model.generate(prompt, **params) for prompt in inputs["prompt"]]

    params = {"max_tokens": 200, "temperature": 0.8, "top_k": 40, "seed": 0}
    return Served(pandas.DataFrame({"prompt": [""]}), predict, params)
