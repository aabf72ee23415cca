"""The Transformer: an encoder and a decoder that are made of attention alone.

    loss = - mean over t of (1 - ε) log P(y_t | y before t, x) + ε mean over v of log P(v | ...)

Vaswani, Shazeer, Parmar, Uszkoreit, Jones, Gomez, Kaiser and Polosukhin (2017), "Attention Is All
You Need".
"""

import functools
from collections.abc import Iterable, Sequence

import jax
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model, require
from jaxpt.core.method import Assets, Batch
from jaxpt.layers.dropout import Keys
from jaxpt.methods.transformer.featurizer import TransformerFeaturizer
from jaxpt.methods.transformer.network import POSITIONS, TransformerNetwork, TranslatorSpec
from jaxpt.methods.translation.method import TranslationMethod
from jaxpt.methods.translation.translator import BeamTranslator

_SHAPE_KEYS = ("layers", "dim", "heads", "mlp_dim", "key_size", "positions", "pre_norm")
_WARMUP_STEPS = 4000


class TransformerTranslator(BeamTranslator):
    description = "a Transformer translator"

    def source_labels(self, text: str) -> list[str]:
        return [self.pieces.label(i) for i in self.pieces.encode([text])[0]]


class Transformer(TranslationMethod):
    shares_vocabulary = True

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        super().check(config)
        model = config.model
        require_range(config, "model.heads", "model.mlp_dim", "model.key_size", at_least=1)
        require_range(config, "model.attention_dropout", at_least=0, below=1)
        require_choice("model.positions", model.positions, POSITIONS)
        if model.dim % model.heads:
            raise UserError(f"model.heads={model.heads} must divide model.dim={model.dim}.")

    @classmethod
    def settle(
        cls, config: ConfigDict, init: Model | None, sources: Iterable[str] | None
    ) -> Assets:
        model, warmup = config.model, config.schedule.warmup
        if init is not None:
            spec = require(init, TransformerTranslator, "init").featurizer().spec
            model.update({key: getattr(spec, key) for key in _SHAPE_KEYS})
            if spec.positions == "learned":
                config.data.max_length = spec.max_length
        model.mlp_dim = model.mlp_dim or 4 * model.dim
        if config.optimizer.learning_rate is None:
            # The peak of the paper's dim^-0.5 min(step^-0.5, step warmup^-1.5).
            steps = warmup if warmup >= 1 else _WARMUP_STEPS
            config.optimizer.learning_rate = (model.dim * steps) ** -0.5
        return {}

    @functools.cached_property
    def _featurizer(self) -> TransformerFeaturizer:
        spec = TranslatorSpec(**self.config.model, max_length=self.config.data.max_length)
        return TransformerFeaturizer(spec, self.pieces)

    def encode_sources(self, sentences: Sequence[str]) -> list[list[int]]:
        return self.pieces.encode(sentences)

    def build(self, rngs: nnx.Rngs) -> TransformerNetwork:
        spec = self._featurizer.spec
        return TransformerNetwork(spec, self.pieces.vocab_size, self.config.precision, rngs)

    def logits(
        self, model: TransformerNetwork, batch: Batch, inputs: jax.Array, keys: Keys
    ) -> jax.Array:
        return model(batch["source"], batch["source_length"], inputs, keys)

    def publish(self, model: TransformerNetwork) -> TransformerTranslator:
        longest = self.config.data.max_length
        return TransformerTranslator(model, self._featurizer, self.pieces, self.languages, longest)
