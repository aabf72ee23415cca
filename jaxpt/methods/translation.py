"""What the Transformer and CoVe share: the loss, the tokenizers, and beam search.

    loss = - mean over t of (1 - ε) log P(y_t | y before t, x) + ε mean over v of log P(v | ...)

ε is the label smoothing of Szegedy et al. (2016).
"""

import abc
import collections
import functools
import hashlib
import itertools
import json
import math
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt import registry
from jaxpt.data.catalogue import locate
from jaxpt.data.derived import derived_folder, preparation
from jaxpt.data.labelled import read_texts
from jaxpt.data.mixture import is_mixture, is_validated_by_source, mixed
from jaxpt.data.pair_split import PairSplit, source_ranges
from jaxpt.data.parallel import Languages, Pair, ParallelText
from jaxpt.data.seen import Seen
from jaxpt.encoder import (
    BaseEncoderMethod,
    Encoder,
    Packed,
    Tokens,
    batches,
    pad,
    windows,
)
from jaxpt.inference.decoding import BeamSearch, Best, Step
from jaxpt.layers.basic import log_probabilities, look_up
from jaxpt.layers.cross_entropy import Head, fused_sums, z_loss
from jaxpt.method import (
    Assets,
    Batch,
    Context,
    Dataset,
    Method,
    Pretrained,
    Term,
    fused_head,
    offers,
    require_methods,
)
from jaxpt.methods.configs import TranslationConfig
from jaxpt.methods.translation_batches import (
    PairBatches,
    PairStore,
    as_batch,
    pair_store,
    round_count,
    rows_for_devices,
    usable_pairs,
)
from jaxpt.models import Attending, AttentionMap, Model, Predictor, Translator, as_list
from jaxpt.sharding import constrain
from jaxpt.text.bpe import ByteBpe, dummy_bpe
from jaxpt.text.reversible import BpeTokenizer, ReversibleTokenizer, WordTokenizer
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.spool import in_groups

_TYPICAL_LENGTH = 32  # tokens to a sentence, in a dry run
_TYPICAL_DEVICES = 8  # a derived batch size is a multiple of it
_POSITIONS_PER_CALL = 2048  # of sources, times beams
_LINES_AT_ONCE = 1 << 12
_EXTRA_TOKENS = 50  # a translation may be this much longer than its source, or twice as long


def smoothed_loss(
    logits_NV: jax.Array, targets_N: jax.Array, mask_N: jax.Array, smoothing: Any, vocab_size: int
) -> dict[str, Term]:
    """The label-smoothed cross-entropy. Logits beyond `vocab_size` are the table's padding."""
    target_N = -log_probabilities(logits_NV, targets_N)
    total_N = logits_NV.sum(-1, jnp.float32, where=jnp.arange(logits_NV.shape[-1]) < vocab_size)
    uniform_N = jax.nn.logsumexp(logits_NV.astype(jnp.float32), -1) - total_N / vocab_size
    return _terms(target_N.sum(where=mask_N), uniform_N.sum(where=mask_N), mask_N.sum(), smoothing)


def fused_smoothed_loss(
    head: Head, targets_BT: jax.Array, mask_BT: jax.Array, smoothing: Any, context: Context
) -> dict[str, Term]:
    """The same without logits. The two losses differ by the target's logit less the mean logit."""
    layer, states_BTD = head
    is_token_V = jnp.arange(len(layer.table)) < (layer.vocab_size or len(layer.table))
    rows_BTD = look_up(layer.table, targets_BT) - layer.table.mean(0, where=is_token_V[:, None])
    gaps_BT = (states_BTD * rows_BTD).sum(-1)
    if layer.bias is not None:
        gaps_BT += layer.bias[targets_BT] - layer.bias.mean(where=is_token_V)
    target, _, z = fused_sums(layer, states_BTD, targets_BT, mask_BT, context.z_weight)
    uniform, count = target + gaps_BT.sum(where=mask_BT), mask_BT.sum()
    return _terms(target, uniform, count, smoothing) | context.z_terms(z, count)


def _terms(target: Any, uniform: Any, count: Any, smoothing: Any) -> dict[str, Term]:
    return {
        "next_token": Term(target, count, 1 - smoothing),
        "any_token": Term(uniform, count, smoothing),
    }


def shift_right(targets: jax.Array, start: int) -> jax.Array:
    """The decoder's inputs for predicting `targets`, by teacher forcing."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=start)


class TranslationMethod(BaseEncoderMethod, Method):
    """An encoder and a decoder, trained on pairs of sentences. `build` returns a module with:

    - `__call__(source, inputs, keys)`, which gives the (batch x length, vocabulary) logits of the
      token after each of the decoder's inputs. `source` is a padded batch of `pack_tokens`;
    - `encoder`, the module that tasks keep and that `encoder_states` is given.

    It may also offer these, which are not used once `__call__` is overridden:

    - `decoding(source, steps)`, which gives beam search a cached step and its first cache;
    - `output_layer(source, inputs, keys)`, the last linear map and its input, for a fused loss;
    - `attention(source, inputs)`, the weights (layers, batch, heads, queries, keys) by name.

    A training batch has `source`, `target`, `source_length` and `target_length`.
    """

    config: TranslationConfig
    data_kind = "pairs"
    likelihood_term = "next_token"
    shares_vocabulary: ClassVar[bool]  # between the two languages; otherwise it is the target's
    ids_key: ClassVar[str]  # the name of the (batch, length) ids in a `source`

    @functools.cached_property
    def tokenizer(self) -> ReversibleTokenizer:
        return ReversibleTokenizer.from_assets(self.assets)

    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        targets, smoothing = batch["target"], context.scalars["label_smoothing"]
        mask = jnp.arange(targets.shape[1]) < batch["target_length"][:, None]
        inputs = shift_right(targets, self.tokenizer.end)
        arguments, size = (self.source_of(batch), inputs, context.keys), self.tokenizer.vocab_size
        head = fused_head(model, *arguments, over=("__call__",))
        if head and not head[0].soft_cap:  # the mean of capped logits is not linear in the table
            return fused_smoothed_loss(head, targets, mask, smoothing, context)
        logits = model(*arguments)
        terms = smoothed_loss(logits, targets.ravel(), mask.ravel(), smoothing, size)
        if context.z_weight is not None:
            terms |= context.z_terms(z_loss(logits, mask.ravel()), mask.sum())
        return terms

    def scalars(self) -> dict[str, float]:
        return {"label_smoothing": self.config.train.label_smoothing}

    def source_of(self, batch: Batch) -> Batch:
        """A training batch's source sentences, as the network reads them."""
        return {self.ids_key: batch["source"], "length": batch["source_length"]}

    def encode_sources(self, sentences: Sequence[str]) -> Sequence[Any]:
        """Each source sentence's ids."""
        packed = map(self.pack_tokens, self.tokenize_texts(sentences))
        return [sentence.arrays[self.ids_key] for sentence in packed]

    def encoder_network(self, model: Any) -> nnx.Module:
        return model.encoder

    def check_network(self, model: Any) -> None:
        if not registry.is_custom(registry.method_name(type(self))):
            return
        require_methods(self, model, {"__call__": ("source", "inputs", "keys")})
        if not isinstance(getattr(model, "encoder", None), nnx.Module):
            raise UserError(
                f"{type(self).__name__}.build returns a {type(model).__name__}, which lacks the "
                "module `encoder`. Define it."
            )
        self.state_shapes()

    def dataset(self) -> Dataset:
        train = self._store("train")
        valid = self._store("valid") if self.config.data.valid else None
        config = self.config
        trains: Sequence[range | None] = [None]
        valids: Sequence[range | None] = [None]
        if is_mixture(config):
            trains = source_ranges(config, "train")
            valids = [None, *[range(0)] * (len(trains) - 1)]
        if is_validated_by_source(config):
            valids = source_ranges(config, "valid") if valid else trains
        parts = [
            PairBatches(config, train, valid, self._split, *own)
            for own in zip(trains, valids, strict=True)
        ]
        batches, self._validated = mixed(config, parts), np.concatenate([p.held_out for p in parts])
        if self._split and self.tokenizer.kind != "words":  # an unknown word is cheap to predict
            batches.valid_bytes = int(self._split.target_bytes[self._validated].sum())
        return batches

    def validated_on(self) -> str | None:
        """Pairs over `data.max_length` are not scored, and which they are depends on the tokens."""
        if not self._split:
            return None
        return hashlib.sha256(self._split.valid_keys[self._validated].tobytes()).hexdigest()

    @functools.cached_property
    def _split(self) -> PairSplit | None:
        return _split(self.config, self.seen_by_init)

    def trained_on(self) -> Seen | None:
        return self._split.trained_on() if self._split else None

    def _store(self, split: str) -> "PairStore":
        encoders = self.encode_sources, self.tokenizer.encode
        return pair_store(_text(self.config, split), encoders, self.assets)

    def stand_in_batch(self) -> Batch:
        width = self.config.data.max_length
        rows = round_count(self.config.train.batch_size * _TYPICAL_LENGTH / width)
        shape = 2, rows_for_devices(rows)
        return as_batch(np.zeros((*shape, width), np.int32), np.full(shape, width, np.int32))

    @classmethod
    def sources(cls, config: TranslationConfig) -> dict[str, Any]:
        splits = [split for split in ("train", "valid") if config.data[split]]
        return {f"data.{split}": _text(config, split).files for split in splits}

    @classmethod
    @abc.abstractmethod
    def resolve_model(
        cls, config: Any, init: Model | None, sources: Iterable[str] | None
    ) -> tuple[TranslationConfig, Assets]:
        """The method's own part of `resolve`. A dry run has no source sentences."""

    @classmethod
    def resolve(
        cls, config: TranslationConfig, pretrained: Pretrained
    ) -> tuple[TranslationConfig, Assets]:
        """Chooses or trains the tokenizer, and derives the batch size from the pairs' lengths."""
        if pretrained.dry_run:
            config, own = cls.resolve_model(config, pretrained.init, None)
            tokenizer = _given_tokenizer(config, pretrained)
            tokenizer = tokenizer or BpeTokenizer(dummy_bpe(config.tokenizer.vocab_size))
            return _with_batch_size(config, _TYPICAL_LENGTH), {**own, **tokenizer.to_assets()}

        text = _text(config, "train")
        if config.data.valid and not (valid := _text(config, "valid")).prepared_parts:
            collections.deque(valid, 0)  # a fault shows before the long work
        split = _split(config, pretrained.data_history.get(cls.data_kind, Seen()))
        training = split.training if split else None
        config, own = cls.resolve_model(config, pretrained.init, _sources(text, training))
        given = _given_tokenizer(config, pretrained)
        tokenizer = given or cls._trained_tokenizer(config, text, training)
        keys = {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
        config, assets = config.replace(keys), {**own, **tokenizer.to_assets()}

        store = cls(config, assets)._store("train")
        pairs = usable_pairs(store, config.data.max_length)
        config = _with_batch_size(config, store.lengths[pairs].max(1).mean())
        if config.schedule.plateau_factor < 1 and config.eval.every_steps is None:
            epoch = math.ceil(len(pairs) / config.train.batch_size)
            config = config.replace({"eval.every_steps": epoch})
        return config, assets

    @classmethod
    def _trained_tokenizer(
        cls, config: TranslationConfig, text: ParallelText, training: np.ndarray | None
    ) -> ReversibleTokenizer:
        """Trains it once for all the runs that ask for the same one, such as a sweep's."""

        def build(folder: pathlib.Path) -> None:
            first = 0 if cls.shares_vocabulary else 1
            sentences = (sentence for pair in _among(text, training) for sentence in pair[first:])
            train = WordTokenizer.train if config.tokenizer.kind == "words" else BpeTokenizer.train
            for name, content in train(sentences, config.tokenizer.vocab_size).to_assets().items():
                (folder / name).write_bytes(content)

        recipe = {"version": 1, "text": text.fingerprint(), "shared": cls.shares_vocabulary}
        if training is not None:
            recipe["pairs"] = hashlib.sha256(training.tobytes()).hexdigest()
        folder = derived_folder(
            "pieces", recipe | config.tokenizer.to_dict(), build, text.prepared_parts
        )
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        return ReversibleTokenizer.from_assets(files)


def _text(config: TranslationConfig, split: str) -> ParallelText:
    data = config.data
    return ParallelText(data[split], Languages(data.source, data.target), split)


def _split(config: TranslationConfig, seen: Seen) -> PairSplit | None:
    if config.data.hold_out == "by_seed":
        return None
    valid = _text(config, "valid") if config.data.valid else None
    return PairSplit(config, _text(config, "train"), valid, seen)


def _among(text: ParallelText, marked: np.ndarray | None) -> Iterable[Pair]:
    return text if marked is None else itertools.compress(text, marked)


def _sources(text: ParallelText, training: np.ndarray | None) -> Iterator[str]:
    """The source sentences of training. A prepared folder keeps them only if they are read."""
    sources = (source for source, _ in _among(text, training))
    if not (preparation() or text.prepared_parts):
        yield from sources
        return

    def build(folder: pathlib.Path) -> None:
        with open(folder / "sources.jsonl", "w") as file:
            file.writelines(json.dumps(source) + "\n" for source in sources)

    marks = None if training is None else hashlib.sha256(training.tobytes()).hexdigest()
    recipe = {"format": 1, "text": text.fingerprint(), "pairs": marks}
    folder = derived_folder("sources", recipe, build, text.prepared_parts)
    yield from map(json.loads, (folder / "sources.jsonl").read_bytes().splitlines())


def _given_tokenizer(
    config: TranslationConfig, pretrained: Pretrained
) -> ReversibleTokenizer | None:
    if isinstance(pretrained.init, BeamTranslator):
        if config.tokenizer.source:
            raise UserError("init brings its own tokenizer. Leave out tokenizer.source.")
        return pretrained.init.tokenizer
    if pretrained.tokenizer is None:
        return None
    return BpeTokenizer(ByteBpe.from_folder(pretrained.tokenizer))


def _with_batch_size(config: TranslationConfig, mean_length: float) -> TranslationConfig:
    if config.train.batch_size is not None:
        return config
    pairs = round_count(config.train.batch_tokens / mean_length, _TYPICAL_DEVICES)
    return config.replace({"train.batch_size": rows_for_devices(pairs)})


# The trained model


class BeamTranslator(Translator, Encoder, Attending, Predictor, abc.ABC):
    """Translates by beam search. It reads a source sentence as a task would read any text."""

    method: TranslationMethod

    def __init__(self, module: nnx.Module, method: TranslationMethod) -> None:
        super().__init__(module, method)
        data = method.config.data
        self.tokenizer, self.languages = method.tokenizer, Languages(data.source, data.target)
        self._max_length = data.max_length

    @abc.abstractmethod
    def source_labels(self, text: str) -> list[str]:
        """What to show for each position of a packed text."""

    def translate(
        self, texts: Sequence[str], *, beams: int = 4, length_penalty: float = 0.6
    ) -> list[str]:
        """A blank text stays blank. One that is too long for the model is translated in parts."""
        search = BeamSearch(beams, length_penalty)
        parts = [self._parts(tokens) for tokens in self.method.tokenize_texts(as_list(texts))]
        if cut := sum(len(each) > 1 for each in parts):
            warn(
                f"{cut:,} text(s) longer than the model's {self._max_length} tokens are translated "
                "in parts. One sentence at a time translates better."
            )
        found = iter(self._best([part for each in parts for part in each], search))
        return [self.tokenizer.decode(i for _ in each for i in next(found)) for each in parts]

    def _parts(self, tokens: Tokens) -> list[Packed]:
        found = windows(self.method, tokens, self._max_length, stride=self._max_length)
        return [window.packed for window in found if window.seen]

    def _best(self, sources: Sequence[Packed], search: BeamSearch) -> list[list[int]]:
        """The ids of each source's best translation."""
        found: list[list[int]] = [[] for _ in sources]
        positions = _POSITIONS_PER_CALL // search.beams
        with progress("Translating", len(sources)) as bar:
            for group, source in batches(sources, self._max_length, positions):
                width = source[self.method.ids_key].shape[1]
                steps = width + max(width, _EXTRA_TOKENS)
                steps = min(steps, self.method.max_positions or steps)
                best = _search(self.module, source, search, steps, self.tokenizer.end)
                tokens, lengths, _ = jax.device_get(best)
                for row, index in enumerate(group):
                    found[index] = tokens[row, : lengths[row]].tolist()
                bar.advance(len(group))
        return found

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """The translation of every line, or of every row of a table, blank ones too."""
        file, columns = locate(path, f"test.{self.languages[0]}"), ("text", "source")
        lines = list(read_texts(file, usual=(str(self.languages[0]), *columns)))
        for group in in_groups(lines, _LINES_AT_ONCE):
            for translation in self.translate(group):
                yield {"prediction": translation}

    def attention(self, text: str) -> dict[str, AttentionMap]:
        """The maps while it translates. A `cross` query is shown as the token that it writes."""
        if not offers(self.module, "attention", over="__call__"):
            raise UserError(
                f"{type(self.module).__name__} has a __call__ of its own, so its attention is not "
                "known. Define attention(source, inputs) beside it."
            )
        parts, end = self._parts(*self.method.tokenize_texts([text])), self.tokenizer.end
        if len(parts) != 1:
            raise UserError(f"Give a sentence of 1 to {self._max_length} tokens.")
        (ids,) = self._best(parts, BeamSearch())
        ids = [*ids, end][: self.method.max_positions]
        inputs = np.array([[end, *ids[:-1]]], np.int32)
        maps = _attention(self.module, pad(parts, (1, parts[0].length)), inputs)
        source, written = self.source_labels(text), [self.tokenizer.label(i) for i in ids]
        read = ["<s>", *written[:-1]]
        axes = {"encoder": (source, source), "decoder": (read, read), "cross": (written, source)}
        return {
            name: AttentionMap(np.asarray(maps[name])[:, 0], *labels)
            for name, labels in axes.items()
            if name in maps
        }


@functools.partial(jax.jit, static_argnames=("search", "steps", "end"))
@jax.default_matmul_precision("highest")
def _search(network: Any, source: Batch, search: BeamSearch, steps: int, end: int) -> Best:
    lengths = source["length"]
    limits = jnp.where(lengths > 0, lengths + jnp.maximum(lengths, _EXTRA_TOKENS), 0)
    if offers(network, "decoding", over="__call__"):
        decode, cache = network.decoding(source, steps)
    else:
        decode, cache = _uncached_decoding(network, source, steps)

    def step(cache: Any, tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, Any]:
        logits, cache = decode(cache, tokens, position)
        # An empty translation would outscore a hard sentence's best one.
        is_empty = (position == 0) & (jnp.arange(logits.shape[-1]) == end)
        return jnp.where(is_empty, -jnp.inf, logits), cache

    best = search(step, cache, jnp.full_like(lengths, end), end=end, steps=steps, limits=limits)
    return jax.tree.map(constrain, best)


def _uncached_decoding(network: Any, source: Batch, steps: int) -> tuple[Step, Any]:
    """Calls the whole network for every token. Its cache is the source and the tokens so far."""

    def step(cache: Any, tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, Any]:
        source, inputs = cache[0], cache[1].at[:, position].set(tokens)
        logits = network(source, inputs, None).reshape(*inputs.shape, -1)
        return logits[:, position], (source, inputs)

    return step, (source, jnp.zeros((len(source["length"]), steps), jnp.int32))


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(network: Any, source: Batch, inputs: jax.Array) -> dict[str, jax.Array]:
    return jax.tree.map(constrain, network.attention(source, inputs))
