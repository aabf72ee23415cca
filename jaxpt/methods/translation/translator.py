"""A trained translator, whatever its network: batching, beam search, files and attention."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.encoder import Encoder
from jaxpt.core.encoding import batches, pad, windows
from jaxpt.core.errors import UserError
from jaxpt.core.featurizer import Featurizer, Packed
from jaxpt.core.interfaces import Attending, AttentionMap, Predictor, Translator, as_list
from jaxpt.core.mesh import constrain
from jaxpt.core.method import Batch
from jaxpt.core.progress import progress, warn
from jaxpt.core.weights import weights_of
from jaxpt.data.catalogue import locate
from jaxpt.data.parallel import Languages
from jaxpt.data.readers import read_lines
from jaxpt.decoding.beam import BeamSearch, Best
from jaxpt.text.pieces import Pieces

_POSITIONS_PER_CALL = 2048  # of sources, times beams
_LINES_AT_ONCE = 1 << 12
_EXTRA_TOKENS = 50  # a translation may be this much longer than its source, or twice as long


def shifted(targets: jax.Array, start: int) -> jax.Array:
    """What the decoder reads when it is to write `targets`."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=start)


@functools.partial(jax.jit, static_argnames=("featurizer", "search", "end"))
@jax.default_matmul_precision("highest")
def _search(
    network: Any, featurizer: Featurizer, batch: Batch, search: BeamSearch, end: int
) -> Best:
    lengths = batch["length"]
    width = batch[network.source_ids].shape[1]
    steps = width + max(width, _EXTRA_TOKENS)
    steps = min(steps, featurizer.max_positions or steps)
    limits = jnp.where(lengths > 0, lengths + jnp.maximum(lengths, _EXTRA_TOKENS), 0)
    decode, cache = network.decoding(featurizer, batch, steps)

    def step(cache: Any, tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, Any]:
        logits, cache = decode(cache, tokens, position)
        # Saying nothing is cheap, and would beat a hard sentence's best translation.
        is_empty = (position == 0) & (jnp.arange(logits.shape[-1]) == end)
        return jnp.where(is_empty, -jnp.inf, logits), cache

    best = search(step, cache, jnp.full_like(lengths, end), end=end, steps=steps, limits=limits)
    return jax.tree.map(constrain, best)


@functools.partial(jax.jit, static_argnames="featurizer")
@jax.default_matmul_precision("highest")
def _attention(network: Any, featurizer: Featurizer, batch: Batch, inputs: jax.Array) -> Any:
    return jax.tree.map(constrain, network.attention(featurizer, batch, inputs))


class BeamTranslator(Translator, Encoder, Attending, Predictor, abc.ABC):
    """The featurizer reads the sources, for translation as for any task. The network has:

    - `encoder`, the featurizer's network, and `source_ids`, the name of its (batch, length) input;
    - `decoding(featurizer, batch, steps)`, which gives beam search its step and first cache;
    - `attention(featurizer, batch, inputs)`, weights (layers, batch, heads, queries, keys) by name.
    """

    def __init__(
        self,
        network: Any,
        featurizer: Featurizer,
        pieces: Pieces,
        languages: Languages,
        max_length: int,
    ) -> None:
        super().__init__(network)
        self.pieces, self.languages = pieces, languages
        self._featurizer, self._max_length = featurizer, max_length

    @abc.abstractmethod
    def source_labels(self, text: str) -> list[str]:
        """What to show for each position of a packed text."""

    def featurizer(self) -> Any:
        return self._featurizer

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.module.encoder)

    def translate(
        self, texts: Sequence[str], *, beams: int = 4, length_penalty: float = 0.6
    ) -> list[str]:
        """A blank text stays blank. One that is too long for the model is translated in parts."""
        search = BeamSearch(beams, length_penalty)
        parts = [self._parts(units) for units in self._featurizer.tokenize(as_list(texts))]
        if cut := sum(len(each) > 1 for each in parts):
            warn(
                f"{cut:,} text(s) longer than the model's {self._max_length} tokens are translated "
                "in parts. One sentence at a time translates better."
            )
        found = iter(self._best([part for each in parts for part in each], search))
        return [self.pieces.decode(i for _ in each for i in next(found)) for each in parts]

    def _parts(self, units: Any) -> list[Packed]:
        found = windows(self._featurizer, units, self._max_length, stride=self._max_length)
        return [window.packed for window in found if window.seen]

    def _best(self, sources: Sequence[Packed], search: BeamSearch) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in sources]
        positions = _POSITIONS_PER_CALL // search.beams
        with progress("Translating", len(sources)) as bar:
            for group, batch in batches(sources, self._max_length, positions):
                best = _search(self.module, self._featurizer, batch, search, self.pieces.end)
                tokens, lengths, _ = jax.device_get(best)
                for row, index in enumerate(group):
                    found[index] = tokens[row, : lengths[row]].tolist()
                bar.advance(len(group))
        return found

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """The translation of every line, blank ones too."""
        lines = list(read_lines(locate(path, f"test.{self.languages[0]}")))
        for start in range(0, len(lines), _LINES_AT_ONCE):
            for translation in self.translate(lines[start : start + _LINES_AT_ONCE]):
                yield {"prediction": translation}

    def attention(self, text: str) -> dict[str, AttentionMap]:
        """While it translates the text. A query of `cross` is shown as the token that it writes."""
        parts = self._parts(*self._featurizer.tokenize([text]))
        if len(parts) != 1:
            raise UserError(f"Give a sentence of 1 to {self._max_length} tokens.")
        (ids,) = self._best(parts, BeamSearch())
        ids = [*ids, self.pieces.end][: self._featurizer.max_positions]
        inputs = np.array([[self.pieces.end, *ids[:-1]]], np.int32)
        maps = _attention(self.module, self._featurizer, pad(parts, (1, parts[0].length)), inputs)
        source, written = self.source_labels(text), [self.pieces.label(i) for i in ids]
        read = ["<s>", *written[:-1]]
        axes = {"encoder": (source, source), "decoder": (read, read), "cross": (written, source)}
        return {
            name: AttentionMap(np.asarray(maps[name])[:, 0], *labels)
            for name, labels in axes.items()
            if name in maps
        }
