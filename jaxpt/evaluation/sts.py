"""Semantic textual similarity: how the cosines of sentence vectors correlate with people's ratings.

Cer et al. (2017), "SemEval-2017 Task 1". Nothing is trained, and each text is encoded alone, as in
Reimers and Gurevych (2019), "Sentence-BERT".
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from jaxpt.data import catalogue
from jaxpt.data.held_out import file_digests_of, held_out_source
from jaxpt.data.labelled import (
    DEFAULT_LAYOUT,
    LABELLED_SETS,
    as_number,
    in_fixed_order,
    read_labelled,
)
from jaxpt.data.seen import Seen, example_keys
from jaxpt.data.tables import MissingColumn, read_table
from jaxpt.encoder import Encoder, pack_truncated, token_states
from jaxpt.evaluation.metrics import bootstrap_error
from jaxpt.layers.pooling import SentencePooling
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.models import Result, WordVectors
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError, require_choice

# Each takes a text's (positions, dim) states.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "first": lambda states: states[0],
    "last": lambda states: states[-1],
}
_OWN = "own"  # `Encoder.pool`
_MAX_POSITIONS = 2048  # for an encoder that has no limit of its own
_LAYOUTS = (*LABELLED_SETS["stsb"].layouts, DEFAULT_LAYOUT, DEFAULT_LAYOUT | {"label": "score"})


def sts(
    model: Encoder | WordVectors,
    *,
    data: str = "stsb",
    limit: int | None = None,
    pooling: str | None = None,
    layer: int = -1,
    special_tokens: bool = True,
    columns: tuple | None = None,
) -> Result:
    """Spearman's and Pearson's correlation of the pairs' cosines with their ratings.

    `pooling` is mean, max, first or last, of one layer's states; or own, the model's pooled vector.
    The default is own for a model that declares a sentence embedding, and else mean. `columns`
    names a table's two texts and its rating.
    """
    encoder = model if isinstance(model, Encoder) else WordEmbeddings.of(model)
    method = encoder.as_encoder()[0]
    declared = SentencePooling.from_assets(method.assets)
    reads_states = layer != -1 or not special_tokens
    pooling = pooling or (_OWN if declared and not reads_states else "mean")
    require_choice("pooling", pooling, [*_POOLINGS, _OWN])
    if pooling == _OWN and reads_states:
        raise UserError("pooling=own takes neither layer nor special_tokens. Use pooling=mean.")
    if layer != -1 and not -(count := method.layer_count) <= layer < count:
        raise UserError(f"The model has layers 0 to {count - 1}, and no layer {layer}.")

    source = held_out_source(data) if catalogue.is_named(data) else str(data)
    pairs, ratings = _rated_pairs(source, columns)
    whole = catalogue.check_size(source, len(pairs)) or len(pairs)
    pairs, ratings = pairs[:limit], ratings[:limit]
    rows = {text: row for row, text in enumerate(dict.fromkeys(t for p in pairs for t in p))}
    longest = (declared and declared.max_length) or method.max_positions or _MAX_POSITIONS
    if pooling == _OWN:
        vectors = encoder.pool(list(rows))
        found = pack_truncated(method, [[text] for text in rows], longest) if declared else ()
        truncated = sum(is_cut for _, is_cut in found)
    else:
        reading = _POOLINGS[pooling], layer, special_tokens, longest
        vectors, truncated = _pooled(encoder, list(rows), *reading)

    cosines = _cosines(*(vectors[[rows[pair[side]] for pair in pairs]] for side in (0, 1)))
    table = np.stack([cosines, ratings], 1)
    kinds = {"spearman": True, "pearson": False}
    scores = {name: functools.partial(_correlation, ranked=r) for name, r in kinds.items()}
    metrics = {name: _finite(score(table)) for name, score in scores.items()}
    if metrics["spearman"] is None:
        warn("A correlation needs at least two pairs, with different ratings and cosines.")
    seen, known = model.data_history.get("examples", Seen()), method.known_words(list(rows))
    digests = file_digests_of([source], seen.doubtful_files).values() if seen.doubtful_files else ()
    protocol: dict[str, Any] = {
        "data": source,
        "partial": None if len(pairs) == whole else f"{len(pairs):,} of {whole:,} examples",
        "pooling": pooling,
        "layer": None if pooling == _OWN else layer,
        "special_tokens": None if pooling == _OWN else special_tokens,
        "truncated": truncated,
        "known_words": round(float(known.mean()), 4) if known is not None and len(known) else None,
        "zero_vectors": int((~vectors.any(1)).sum()),
    }
    if overlap := seen.overlap(example_keys(map(in_fixed_order, pairs)), digests):
        protocol["trained_on"] = overlap
    return {
        "task": "sts",
        "protocol": protocol,
        "examples": len(pairs),
        "metrics": metrics,
        "standard_errors": {n: _finite(bootstrap_error(table, s)) for n, s in scores.items()},
    }


def _rated_pairs(source: str, columns: tuple | None) -> tuple[list[tuple[str, str]], list[float]]:
    if columns is not None and len(columns) != len(DEFAULT_LAYOUT):
        raise UserError("columns takes three names: of the two texts, and of the rating.")
    layouts = [dict(zip(DEFAULT_LAYOUT, map(str, columns), strict=True))] if columns else _LAYOUTS
    if not catalogue.is_named(source):
        try:
            read_table(source, layouts, limited=False)
        except MissingColumn as error:
            raise UserError(f"{error} Name others with --columns FIRST,SECOND,RATING.") from None
    pairs, ratings = [], []
    for place, texts, label in read_labelled(source, layouts):
        if len(texts) != 2 or (rating := as_number(str(label))) is None:
            raise UserError(f"{place} needs two texts and a number that rates their similarity.")
        pairs.append(texts)
        ratings.append(rating)
    return pairs, ratings


def _pooled(
    model: Encoder,
    texts: Sequence[str],
    pool: Callable[[np.ndarray], np.ndarray],
    layer: int,
    special_tokens: bool,
    longest: int,
) -> tuple[np.ndarray, int]:
    """A vector for each text, and how many texts were truncated."""
    method = model.as_encoder()[0]
    packed, is_cut = zip(*pack_truncated(method, [[text] for text in texts], longest), strict=True)
    specials = method.pack_tokens(*method.tokenize_texts([""])).length
    vectors = np.zeros((len(texts), method.state_dim), np.float32)
    with progress("Encoding", len(texts)) as bar:
        for index, states in token_states(model, packed, layer):
            if not special_tokens:
                states = states[packed[index].starts[0] :][: len(states) - specials]
            if len(states := states[states.any(1)]):  # a word without a vector is zeros
                vectors[index] = pool(states)
            bar.advance(1)
    return vectors, sum(is_cut)


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In float64, since a model's may all be near 1. Equal vectors tie at 1; a zero one gives 0."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise UserError("The model's vectors are not finite. Check that it has not diverged.")
    first, second = first.astype(np.float64), second.astype(np.float64)
    lengths = np.sqrt(np.square(first).sum(1) * np.square(second).sum(1))
    return np.round((first * second).sum(1) / np.where(lengths > 0, lengths, 1), 10)


def _correlation(table: np.ndarray, ranked: bool) -> float:
    """Of a table's two columns. NaN if one of them is constant."""
    if not np.ptp(table, axis=0).all():
        return math.nan
    return float(np.corrcoef((rankdata(table, axis=0) if ranked else table).T)[0, 1])


def _finite(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value
