"""Learning to translate, with the label smoothing of Szegedy et al. (2016).

loss = - mean over t of (1 - ε) log P(y_t | y before t, x) + ε mean over v of log P(v | ...)
"""

import abc
import collections
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.data.cache import cached_folder
from jaxpt.data.pair_batches import (
    PairBatches,
    as_batch,
    round_count,
    rows_for_devices,
    usable_pairs,
)
from jaxpt.data.pair_store import PairStore, pair_store
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.layers.basic import log_probabilities
from jaxpt.layers.dropout import Keys
from jaxpt.methods.translation.config import check_keys
from jaxpt.methods.translation.translator import BeamTranslator, shifted
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.pieces import Pieces, Subwords, Words
from jaxpt.text.stand_ins import stand_in_bpe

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
    def check(cls, config: ConfigDict) -> None:
        check_keys(config)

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
        return {**own, **(given or Subwords(stand_in_bpe(config.tokenizer.vocab_size))).to_assets()}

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
