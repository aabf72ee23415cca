"""A `LanguageModel` as a model of EleutherAI's lm-evaluation-harness, so that its tasks run too."""

import json
from collections.abc import Sequence
from typing import Any

from jaxpt.models import LanguageModel, Model, require
from jaxpt.utils.errors import UserError


def harness_model(model: Model, *, seed: int = 0) -> Any:
    """What `lm_eval.simple_evaluate` takes as its `model`. The seed is for tasks that sample."""
    language_model = require(model, LanguageModel, "lm-evaluation-harness")  # type: ignore[type-abstract]
    try:
        from lm_eval.api.model import LM
        from lm_eval.models.utils import normalize_gen_kwargs
    except ImportError as error:
        raise UserError(
            f"{error}. Install the harness: pip install lm-eval && pip install --upgrade chardet"
        ) from None

    class HarnessModel(LM):
        def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
            return language_model.loglikelihood([request.args for request in requests])

        def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
            return _whole_texts(language_model, [request.args[0] for request in requests])

        def generate_until(self, requests: Sequence[Any]) -> list[str]:
            batches = dict[str, list[int]]()
            for index, request in enumerate(requests):
                batches.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(index)
            outputs = dict[int, str]()
            for settings, batch in batches.items():
                asked = normalize_gen_kwargs(json.loads(settings))
                sampling = ("temperature", "top_k", "top_p") if asked["do_sample"] else ()
                options: dict[str, Any] = {name: asked.get(name) or None for name in sampling}
                options["temperature"] = (options["temperature"] or 1.0) if sampling else 0.0
                texts = language_model.generate(
                    [requests[index].args[0] for index in batch],
                    asked["max_gen_toks"],
                    stop=[text for text in asked["until"] if text],
                    beams=asked.get("num_beams", 1),
                    seed=seed,
                    **options,
                )
                outputs |= zip(batch, texts, strict=True)
            return [outputs[index] for index in range(len(requests))]

    return HarnessModel()


def _whole_texts(model: LanguageModel, texts: Sequence[str]) -> list[float]:
    """Each text's log-probability as the harness wants it: with its first token scored too."""
    if model.rolling_rule:  # it has no windows, and leaves no token out
        return [score for score, _ in model.rolling_loglikelihood(texts)]
    window = model.context_length
    sizes = model.count_tokens(texts)
    short = [("", text) for text, size in zip(texts, sizes, strict=True) if size <= window]
    long = [text for text, size in zip(texts, sizes, strict=True) if size > window]
    short_scores = iter(model.loglikelihood(short))
    # Windows that overlap by one token leave only a text's first unscored.
    rolled = model.rolling_loglikelihood(long, stride=window - 1)
    openings = model.token_loglikelihoods([("", text[: window // 4 + 1]) for text in long])
    long_scores = (rest + first[0][0] for (rest, _), first in zip(rolled, openings, strict=True))
    return [next(short_scores)[0] if size <= window else next(long_scores) for size in sizes]
