"""Perplexity: exp of the total loss over the total count, per token, per word and per byte."""

import io
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import LanguageModel
from jaxpt.data import catalogue
from jaxpt.data.corpus import Corpus
from jaxpt.evaluation.result import Result
from jaxpt.evaluation.standard_errors import bootstrap_error
from jaxpt.text.detokenizers import DETOKENIZERS

_WIKITEXT = "wikitext-2-raw"
_WINDOW_RULE = "no start token; a window scores the tokens after its first that are new"
_BEFORE_AN_ARTICLE = re.compile(r"^(?= ?\n ?= [^=].* = ?\n ?\n)", re.MULTILINE)


def perplexity(
    model: LanguageModel,
    *,
    data: str = _WIKITEXT,
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    text_field: str = "text",
    detokenize: str | None = None,
) -> Result:
    """Perplexity of each file or record, taken whole. The limit counts lines.

    Words and bytes are counted before the text is de-tokenised.
    """
    data = f"{data}:test" if data in (_WIKITEXT, "ptb") and catalogue.is_named(data) else str(data)
    documents, is_partial = _documents(Corpus(data, text_field), limit)
    originals, form = ["".join(lines) for lines in documents], "as it stands"
    if detokenize:
        require_choice("detokenize", detokenize, DETOKENIZERS)
        form = f"de-tokenised as {detokenize}"
    if detokenize == "wikitext":
        originals = [part for text in originals for part in _BEFORE_AN_ARTICLE.split(text) if part]
        form += ", article by article"
    elif not detokenize and data.startswith(f"{_WIKITEXT}:"):
        originals, form = (
            list(map(_as_transformers_joins, documents)),
            "lines joined by two newlines",
        )
    texts = list(map(DETOKENIZERS[detokenize], originals)) if detokenize else originals

    scores = model.rolling_loglikelihood(texts, window=window, stride=stride)
    if not any(count for _, count in scores):
        raise UserError(f"{data} has no token to score after its first. Give a longer text.")
    window = None if model.rolling_rule else window or model.context_length
    totals = np.array(
        [
            (-score, count, _unscored(count, window, stride), len(text.split()), len(text.encode()))
            for (score, count), text in zip(scores, originals, strict=True)
        ]
    )
    losses, lines = _losses(totals), sum(map(len, documents))
    errors = [_error(totals, unit) for unit in range(len(losses))]
    names = ("perplexity", "word_perplexity", "byte_perplexity")
    # Text without spaces has so few words that the result may not fit in a float.
    metrics = {n: math.exp(x) if x < 700 else None for n, x in zip(names, losses, strict=True)}
    spreads = {n: _product(metrics[n], error) for n, error in zip(names, errors, strict=True)}
    return {
        "task": "perplexity",
        "protocol": {
            "data": data,
            "partial": f"the first {lines:,} lines" if is_partial else None,
            "text": form,
            "limit": limit,
            "window": window,
            "stride": stride or window,
            "rule": model.rolling_rule or _WINDOW_RULE,
            "tokens": int(totals[:, 1].sum()),
            "words": int(totals[:, 3].sum()),
        },
        "examples": lines,
        "metrics": metrics | {"bits_per_byte": losses[2] / math.log(2)},
        "standard_errors": spreads | {"bits_per_byte": _product(errors[2], 1 / math.log(2))},
    }


def wikitext_2(
    model: LanguageModel,
    *,
    data: str = _WIKITEXT,
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
) -> Result:
    """GPT-2's protocol, whose figure is the one per word."""
    found = perplexity(
        model, data=data, limit=limit, window=window, stride=stride, detokenize="wikitext"
    )
    return found | {"task": "wikitext-2"}


def ptb(
    model: LanguageModel,
    *,
    data: str = "ptb",
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
) -> Result:
    found = perplexity(
        model, data=data, limit=limit, window=window, stride=stride, detokenize="ptb"
    )
    return found | {"task": "ptb"}


def _unscored(scored: int, window: int | None, stride: int | None) -> int:
    """How many of a text's tokens open a window and are in no earlier one."""
    if window is None:
        return 0
    return -(-scored // (window - 1)) if stride in (None, window) else 1


def _losses(totals: np.ndarray) -> list[float]:
    """Per token, word and byte, from rows of loss, tokens, unscored tokens, words and bytes."""
    loss, tokens, unscored, words, size = totals.sum(0).tolist()
    mean = loss / max(tokens, 1)
    # Tokens that open a window unscored are given the mean loss, since their words count too.
    whole = mean * (tokens + unscored)
    return [mean, whole / words if words else math.inf, whole / size]


def _error(totals: np.ndarray, unit: int) -> float | None:
    """Over documents, so one long text has none."""
    return bootstrap_error(totals, lambda rows: _losses(rows)[unit])


def _product(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None or not math.isfinite(a * b) else a * b


def _documents(corpus: Corpus, limit: int | None) -> tuple[list[list[str]], bool]:
    """The lines of each document, and whether the limit left any out."""
    documents = list(_first_lines(corpus.documents(), limit and limit + 1))
    is_partial = limit is not None and sum(map(len, documents)) > limit
    if is_partial:
        documents[-1].pop()
    return [lines for lines in documents if lines], is_partial


def _first_lines(documents: Iterable[str], limit: int | None) -> Iterator[list[str]]:
    for document in documents:
        lines = io.StringIO(document, newline="\n").readlines()[:limit]
        yield lines
        if limit is not None and not (limit := limit - len(lines)):
            return


def _as_transformers_joins(lines: list[str]) -> str:
    """The text behind the WikiText figures that are usually quoted for the released GPT-2."""
    return "\n\n".join(line if line.strip() else "" for line in lines)
