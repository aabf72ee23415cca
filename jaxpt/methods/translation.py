"""Learning to translate, with the label smoothing of Szegedy et al. (2016).

loss = - mean over t of (1 - ε) log P(y_t | y before t, x) + ε mean over v of log P(v | ...)
"""

import abc
import collections
import functools
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxpt.data.cache import cached_folder
from jaxpt.data.catalogue import locate
from jaxpt.data.pair_batches import (
    PairBatches,
    PairStore,
    as_batch,
    pair_store,
    round_count,
    rows_for_devices,
    usable_pairs,
)
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.data.readers import read_lines
from jaxpt.encoder import Encoder, Featurizer, Packed, batches, pad, windows
from jaxpt.inference.decoding import BeamSearch, Best
from jaxpt.layers.basic import Keys, log_probabilities
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.methods.pieces import Pieces, Subwords, Words
from jaxpt.models import Attending, AttentionMap, Model, Predictor, Translator, as_list
from jaxpt.sharding import constrain, weights_of
from jaxpt.text.bpe import ByteBpe, dummy_bpe
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError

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
        parts = [self._parts(units) for units in self._featurizer.tokenize_texts(as_list(texts))]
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
        parts = self._parts(*self._featurizer.tokenize_texts([text]))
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


_USUAL_LENGTH = 32  # tokens to a sentence, where there is no data to ask
_USUAL_DEVICES = 8


def _text(config: ConfigDict, split: str) -> ParallelText:
    return ParallelText(config.data[split], _languages(config), split)


def _languages(config: ConfigDict) -> Languages:
    return Languages(config.data.source, config.data.target)


class TranslationMethod(Method):
    shares_vocabulary: ClassVar[bool]  # between the two languages; otherwise it is the target's

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.pieces, self.languages = Pieces.from_assets(assets), _languages(config)

    @classmethod
    @abc.abstractmethod
    def settle(
        cls, config: ConfigDict, init: Model | None, sources: Iterable[str] | None
    ) -> Assets:
        """Fills in the model's own keys and makes its own assets. A plan has no `sources`."""

    @abc.abstractmethod
    def encode_sources(self, sentences: Sequence[str]) -> Sequence[Any]:
        """Each sentence's ids."""

    @abc.abstractmethod
    def logits(self, model: Any, batch: Batch, inputs: jax.Array, keys: Keys) -> jax.Array:
        """(pairs x positions, vocabulary) scores for what follows each of the decoder's inputs."""

    @classmethod
    def sources(cls, config: ConfigDict) -> dict[str, Any]:
        splits = [split for split in ("train", "valid") if config.data[split]]
        return {f"data.{split}": _text(config, split).files for split in splits}

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        text = _text(config, "train")
        if config.data.valid:
            collections.deque(_text(config, "valid"), 0)  # a fault shows before the long work
        own = cls.settle(config, pretrained.init, (source for source, _ in text))
        pieces = _given_pieces(config, pretrained) or cls._learn_pieces(config, text)
        config.tokenizer.update(kind=pieces.kind, vocab_size=pieces.vocab_size)
        assets = {**own, **pieces.to_assets()}

        store = cls(config, assets)._store("train")
        pairs = usable_pairs(store, config.data.max_length)
        _fill_in_batch_size(config, store.lengths[pairs].max(1).mean())
        if config.schedule.plateau_factor < 1 and config.eval.every_steps is None:
            config.eval.every_steps = -(-len(pairs) // config.train.batch_size)
        return assets

    @classmethod
    def _learn_pieces(cls, config: ConfigDict, text: ParallelText) -> Pieces:
        """Once for all the runs that ask for the same, such as a sweep's."""

        def build(folder: pathlib.Path) -> None:
            sentences = (s for pair in text for s in (pair if cls.shares_vocabulary else pair[1:]))
            train = Words.train if config.tokenizer.kind == "words" else Subwords.train
            for name, content in train(sentences, config.tokenizer.vocab_size).to_assets().items():
                (folder / name).write_bytes(content)

        recipe = {"version": 1, "text": text.fingerprint(), "shared": cls.shares_vocabulary}
        folder = cached_folder("pieces", recipe | config.tokenizer.to_dict(), build)
        return Pieces.from_assets({file.name: file.read_bytes() for file in folder.iterdir()})

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        own = cls.settle(config, pretrained.init, None)
        _fill_in_batch_size(config, _USUAL_LENGTH)
        given = _given_pieces(config, pretrained)
        return {**own, **(given or Subwords(dummy_bpe(config.tokenizer.vocab_size))).to_assets()}

    def stand_in_batch(self) -> Batch:
        width = self.config.data.max_length
        rows = rows_for_devices(round_count(self.config.train.batch_size * _USUAL_LENGTH / width))
        return as_batch(np.zeros((2, rows, width), np.int32), np.full((2, rows), width, np.int32))

    def _store(self, split: str) -> PairStore:
        encoders = self.encode_sources, self.pieces.encode
        return pair_store(_text(self.config, split), encoders, self.assets)

    def dataset(self) -> Dataset:
        train = self._store("train")
        valid = self._store("valid") if self.config.data.valid else None
        return PairBatches(self.config, train, valid)

    def scalars(self) -> dict[str, float]:
        return {"label_smoothing": self.config.train.label_smoothing}

    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        targets, smoothing = batch["target"], context.scalars["label_smoothing"]
        real = (jnp.arange(targets.shape[1]) < batch["target_length"][:, None]).ravel()
        logits = self.logits(model, batch, shifted(targets, self.pieces.end), context.keys)
        surprise = -log_probabilities(logits, targets.ravel())
        size = self.pieces.vocab_size  # the table may have spare rows
        total = logits.sum(-1, jnp.float32, where=jnp.arange(logits.shape[-1]) < size)
        uniform = jax.nn.logsumexp(logits.astype(jnp.float32), -1) - total / size
        return {
            "next_token": Term(surprise.sum(where=real), real.sum(), 1 - smoothing),
            "any_token": Term(uniform.sum(where=real), real.sum(), smoothing),
        }


def _given_pieces(config: ConfigDict, pretrained: Pretrained) -> Pieces | None:
    if isinstance(pretrained.init, BeamTranslator):
        if config.tokenizer.source:
            raise UserError("init brings its own tokenizer. Leave out tokenizer.source.")
        return pretrained.init.pieces
    if pretrained.tokenizer is None:
        return None
    return Subwords(ByteBpe.from_folder(pretrained.tokenizer))


def _fill_in_batch_size(config: ConfigDict, mean_length: float) -> None:
    if config.train.batch_size is None:
        pairs = config.train.batch_tokens / mean_length
        config.train.batch_size = rows_for_devices(round_count(pairs, _USUAL_DEVICES))
