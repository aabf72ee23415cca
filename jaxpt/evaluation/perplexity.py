"""Perplexity: exp of the total loss over the total count, per token and per word."""

import io
import math
from collections.abc import Iterable, Iterator

from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import LanguageModel
from jaxpt.data.corpus import Corpus
from jaxpt.evaluation.result import Result

_WIKITEXT = "wikitext-2-raw"


def perplexity(
    model: LanguageModel,
    *,
    data: str = _WIKITEXT,
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    text_field: str = "text",
) -> Result:
    """Perplexity of each file or record, taken whole. The limit counts lines."""
    data = f"{_WIKITEXT}:test" if data == _WIKITEXT else str(data)
    is_wikitext = data.startswith(f"{_WIKITEXT}:")
    documents = list(_first_lines(Corpus(data, text_field).documents(), limit))
    texts = [
        _as_transformers_joins(lines) if is_wikitext else "".join(lines) for lines in documents
    ]

    scores = model.rolling_loglikelihood(texts, window=window, stride=stride)
    loss, tokens = -sum(score for score, _ in scores), sum(count for _, count in scores)
    if not tokens:
        raise UserError(f"{data} has no token to score after its first. Give a longer text.")
    words = sum(len(text.split()) for text in texts)
    window = window or model.context_length
    # Tokens that open a window unscored are given the mean loss, since their words count too.
    overlapping = stride not in (None, window)
    unscored = sum(1 if overlapping else -(-count // (window - 1)) for _, count in scores)
    whole_loss = loss * (tokens + unscored) / tokens
    return {
        "task": "perplexity",
        "protocol": {
            "data": data,
            "text": "lines joined by two newlines" if is_wikitext else "as it stands",
            "limit": limit,
            "window": window,
            "stride": stride or window,
            "rule": "no start token; a window scores the tokens after its first that are new",
            "tokens": tokens,
        },
        "examples": sum(map(len, documents)),
        "metrics": {
            "perplexity": _exp(loss, tokens),
            "word_perplexity": _exp(whole_loss, words),
            "bits_per_byte": whole_loss / math.log(2) / sum(len(text.encode()) for text in texts),
        },
    }


def _first_lines(documents: Iterable[str], limit: int | None) -> Iterator[list[str]]:
    for document in documents:
        lines = io.StringIO(document, newline="\n").readlines()[:limit]
        yield lines
        if limit is not None and not (limit := limit - len(lines)):
            return


def _as_transformers_joins(lines: list[str]) -> str:
    """The text behind the WikiText figures that are usually quoted for the released GPT-2."""
    return "\n\n".join(line if line.strip() else "" for line in lines)


def _exp(loss: float, count: int) -> float | None:
    # Text without spaces has so few words that the result may not fit in a float.
    return math.exp(loss / count) if count and loss / count < 700 else None
