"""A language model in MLflow's registry: prompts in, continuations out."""

from typing import Any

import pandas

from raykiln.kinds.llm.trained import LanguageModel
from raykiln.plugins.interface import Served


def serve(model: LanguageModel) -> Served:
    def predict(inputs: Any, **params: Any) -> list[str]:
        return [model.generate(prompt, **params) for prompt in inputs["prompt"]]

    own = model.sampling()
    temperature = own.temperature if own.do_sample else 0.0
    params = {
        "max_tokens": own.max_new_tokens,
        "temperature": temperature,
        "top_k": own.top_k,
        "seed": 0,
        "chat": False,
    }
    return Served(pandas.DataFrame({"prompt": [""]}), predict, params)
