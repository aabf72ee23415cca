"""A trained or imported BERT: an `Encoder`, and a `Predictor` that fills in `[MASK]`."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.core.buckets import by_length, padded
from jaxpt.core.encoder import Encoder, LinearHead
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import Attending, AttentionMap, Predictor
from jaxpt.core.mesh import constrain
from jaxpt.core.weights import weights_of
from jaxpt.data.readers import read_lines
from jaxpt.methods.bert.featurizer import BertFeaturizer
from jaxpt.methods.bert.network import BertEncoder, BertNetwork
from jaxpt.text.wordpiece import CONTINUATION, MASK, WordPiece

_CANDIDATES = 5
_LINES_PER_GROUP = 512
_TOKENS_PER_CALL = 2048


@functools.partial(jax.jit, static_argnames="markers")
@jax.default_matmul_precision("highest")
def _likeliest(
    network: BertNetwork,
    ids: jax.Array,
    lengths: jax.Array,
    positions: jax.Array,
    markers: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    top = network.encoder(ids, 0 * ids, lengths).top
    probabilities = jax.nn.softmax(network.word_logits(top, positions[:, None])[:, 0])
    chances, pieces = jax.lax.top_k(probabilities.at[:, markers].set(-1), _CANDIDATES)
    return constrain(chances), constrain(pieces)


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(encoder: BertEncoder, ids: jax.Array) -> jax.Array:
    return constrain(encoder.transformer.attention_maps(encoder.embed(ids, 0 * ids))["self"][:, 0])


class BertModel(Encoder, Predictor, Attending):
    description = "a BERT model"

    def __init__(
        self, network: BertNetwork, tokenizer: WordPiece, head: LinearHead | None = None
    ) -> None:
        super().__init__(network)
        self.tokenizer = tokenizer
        self._head = head

    def featurizer(self) -> BertFeaturizer:
        return BertFeaturizer(self.module.encoder.spec, self.tokenizer)

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.module.encoder)

    def linear_head(self) -> LinearHead | None:
        return self._head

    def attention(self, text: str) -> dict[str, AttentionMap]:
        """Over `[CLS] text [SEP]`. A `[MASK]` in the text is the marker."""
        tokenizer, encoder = self.tokenizer, self.module.encoder
        ids = [tokenizer.start, *self._with_masks(text)[0], tokenizer.separator]
        if len(ids) > encoder.spec.context:
            raise UserError(
                f"The text has {len(ids):,} tokens, and the model sees {encoder.spec.context:,}. "
                "Give a shorter one."
            )
        pieces = [tokenizer.pieces[piece] for piece in ids]
        weights = np.asarray(_attention(encoder, np.array([ids], np.int32)))
        return {"self": AttentionMap(weights, pieces, pieces)}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Fills in each line of a text file. A line without `[MASK]` comes back as it is."""
        if not any(MASK in line for line in read_lines(path)):
            raise UserError(
                f"{path} has no {MASK} for a pre-trained BERT to fill in. Put one in each line, "
                "or fine-tune the model to predict labels: jaxpt train classify init=MODEL ..."
            )
        lines = read_lines(path)
        while group := list(itertools.islice(lines, _LINES_PER_GROUP)):
            for text, masks in zip(group, self.fill_masks(group), strict=True):
                yield {
                    "text": text,
                    "prediction": _filled(text, [candidates[0][0] for candidates in masks]),
                    "candidates": [dict(candidates) for candidates in masks],
                }

    def fill_masks(self, texts: Sequence[str]) -> list[list[list[tuple[str, float]]]]:
        """Per text and `[MASK]` in it, the five likeliest pieces with their probabilities.

        In a text that is too long for the model, each mask sees a window around itself.
        """
        spec, tokenizer = self.module.encoder.spec, self.tokenizer
        if self.module.word_head is None:
            raise UserError(
                f"This BERT was saved without the head that fills in {MASK}. Use a pre-trained "
                "one, such as google-bert/bert-base-uncased."
            )
        rows, places = [], []
        per_text = [self._windows(text, spec.context - 2) for text in texts]
        for window, place in itertools.chain.from_iterable(per_text):
            rows.append([tokenizer.start, *window, tokenizer.separator])
            places.append(place if spec.left_to_right else place + 1)  # which predicts the next

        found: dict[int, list[tuple[str, float]]] = {}
        for group, shape in by_length(list(map(len, rows)), spec.context, _TOKENS_PER_CALL):
            lengths, positions = padded(
                [[len(rows[i]) for i in group], [places[i] for i in group]], (2, shape[0])
            )
            ids = padded([rows[i] for i in group], shape)
            best = _likeliest(self.module, ids, lengths, positions, tuple(tokenizer.marker_ids))
            for index, chances, pieces in zip(group, *map(np.asarray, best), strict=False):
                names = (tokenizer.pieces[piece] for piece in pieces[chances >= 0])
                found[index] = list(zip(names, chances.tolist(), strict=False))
        in_order = (found[index] for index in range(len(rows)))
        return [list(itertools.islice(in_order, len(windows))) for windows in per_text]

    def _with_masks(self, text: str) -> tuple[list[int], list[int]]:
        """A text's ids, and the places of its masks among them."""
        ids, *rest = self.tokenizer.encode_batch(text.split(MASK))
        places = []
        for part in rest:
            places.append(len(ids))
            ids += [self.tokenizer.mask, *part]
        return ids, places

    def _windows(self, text: str, size: int) -> list[tuple[list[int], int]]:
        """Per mask, the ids around it and its place among them."""
        ids, places = self._with_masks(text)
        starts = [max(min(place - size // 2, len(ids) - size), 0) for place in places]
        return [(ids[s : s + size], place - s) for s, place in zip(starts, places, strict=True)]


def _filled(text: str, pieces: Sequence[str]) -> str:
    filled, *rest = text.split(MASK)
    for piece, following in zip(pieces, rest, strict=True):
        if piece.startswith(CONTINUATION):
            filled, piece = filled.rstrip(), piece.removeprefix(CONTINUATION)
        filled += piece + following
    return filled
