"""BERT: a bidirectional Transformer that restores hidden tokens and judges pairs of passages.

    loss = - mean over chosen t of log P(token t | the disguised pair)
           - mean over pairs of log P(whether the second passage follows the first)

Devlin, Chang, Lee and Toutanova (2019), "BERT: Pre-training of Deep Bidirectional Transformers for
Language Understanding".
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import changed, require_range
from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.core.weights import Blueprint
from jaxpt.data.corpus import Corpus, require_corpus, training_corpus
from jaxpt.data.learnt import learnt_wordpiece
from jaxpt.data.store import TokenStore
from jaxpt.layers.basic import likeliest, log_probabilities
from jaxpt.layers.transformer import ACTIVATIONS
from jaxpt.methods.bert.batches import MaskedPairs
from jaxpt.methods.bert.featurizer import TOKENIZER_FILE, BertFeaturizer
from jaxpt.methods.bert.model import BertModel
from jaxpt.methods.bert.network import BertEncoder, BertNetwork, BertSpec
from jaxpt.methods.bert.store import wordpiece_store
from jaxpt.text.stand_ins import stand_in_text, stand_in_wordpiece
from jaxpt.text.wordpiece import WordPiece
from jaxpt.text.wordpiece_training import SMALLEST_VOCABULARY

_SHORTEST = 5  # three markers, and a token of each passage
_SIZES = ("layers", "dim", "heads", "mlp_dim", "context", "segments")


class Bert(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.tokenizer = WordPiece.from_bytes(assets[TOKENIZER_FILE])

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        model, objective = config.model, config.objective
        require_corpus(config.data.train)
        sizes = ("model.layers", "model.heads", "model.mlp_dim", "data.valid_limit")
        require_range(config, *sizes, at_least=1)
        lengths = ("model.context", "data.length", "data.final_length")
        require_range(config, *lengths, at_least=_SHORTEST)
        require_range(config, "model.segments", at_least=0)
        require_range(config, "tokenizer.vocab_size", at_least=SMALLEST_VOCABULARY)
        shares = ("model.dropout", "model.attention_dropout", "data.valid_share")
        require_range(config, *shares, at_least=0, below=1)
        shares = ("objective.random_share", "data.short_share", "data.final_share")
        require_range(config, "objective.mask_share", *shares, at_least=0, at_most=1)
        require_range(config, "objective.mask_rate", above=0, at_most=1)
        require_range(config, "model.norm_eps", above=0)
        require_choice("model.activation", model.activation, ACTIVATIONS)
        if objective.mask_share + objective.random_share > 1:
            raise UserError(
                f"objective.mask_share={objective.mask_share} and objective.random_share="
                f"{objective.random_share} add up to more than 1. Lower one of them."
            )
        if config.init and config.tokenizer.source:
            raise UserError("init brings its own tokenizer. Leave out tokenizer.source.")
        if not config.init:
            require_range(config, "data.length", "data.final_length", at_most=model.context)
            if model.dim % model.heads:
                raise UserError(f"model.heads={model.heads} must divide model.dim={model.dim}.")

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = training_corpus(config.data)
        learn = functools.partial(learnt_wordpiece, corpus, lowercase=config.tokenizer.lowercase)
        return _settle(config, pretrained, learn)

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        return _settle(config, pretrained, stand_in_wordpiece)

    def stand_in_batch(self) -> Batch:
        config = changed(self.config, {"data.train": stand_in_text(), "data.valid": None})
        return Method.stand_in_batch(type(self)(config, self.assets))

    def dataset(self) -> Dataset:
        data = self.config.data

        def store(source: Any) -> TokenStore:
            return wordpiece_store(Corpus(source, data.text_field), self.tokenizer)

        valid = store(data.valid) if data.valid else None
        return MaskedPairs(self.config, self.tokenizer, store(data.train), valid)

    def build(self, rngs: nnx.Rngs) -> BertNetwork:
        config = self.config
        spec = BertSpec(**config.model)
        encoder = BertEncoder(spec, self.tokenizer.vocab_size, config.precision, rngs)
        return BertNetwork(encoder, rngs, words=True, next_sentence=config.objective.next_sentence)

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The encoder, and the pre-training heads that `init` still has."""
        assert isinstance(init, Encoder)
        weights = init.weights() if isinstance(init, BertModel) else {}
        weights |= {f"encoder.{name}": value for name, value in init.encoder_weights().items()}
        return {name: weights[name] for name in Blueprint(self.build).names() if name in weights}

    def loss(self, model: BertNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        encoder = model.encoder
        states = encoder(batch["ids"], batch["segments"], batch["length"], context.keys)
        logits = model.word_logits(states.top, batch["positions"])
        name = "next_token" if encoder.spec.left_to_right else "masked_token"
        terms = _loss_and_accuracy(name, logits, batch["targets"], batch["scored"])
        if model.sentence_head is not None:
            logits = model.sentence_head(encoder.pool(states.top, batch["length"]))
            labels = 1 - batch["follows"]  # in the published models, 0 means that it follows
            terms |= _loss_and_accuracy("next_sentence", logits, labels, batch["length"] > 0)
        return terms

    def publish(self, model: BertNetwork) -> Model:
        return BertModel(model, self.tokenizer)


def _settle(
    config: ConfigDict, pretrained: Pretrained, learn: Callable[[int], WordPiece]
) -> Assets:
    """Chooses the tokenizer, which `learn` makes if none is given, and fills in the sizes."""
    data, model, settings = config.data, config.model, config.tokenizer
    context = model.context
    if pretrained.init is not None:
        featurizer = _featurizer_of(pretrained.init)
        tokenizer = featurizer.tokenizer
        for key in (*_SIZES, "activation", "norm_eps"):
            model[key] = getattr(featurizer.spec, key)
    elif pretrained.tokenizer is not None:
        tokenizer = WordPiece.from_folder(pretrained.tokenizer)
    else:
        tokenizer = learn(settings.vocab_size)
    settings.vocab_size, settings.lowercase = tokenizer.vocab_size, tokenizer.lowercase
    model.mlp_dim = model.mlp_dim or 4 * model.dim
    data.length = min(data.length, model.context)
    data.final_length = min(data.final_length or max(context, data.length), model.context)
    return {TOKENIZER_FILE: tokenizer.to_bytes()}


def _featurizer_of(init: Model) -> BertFeaturizer:
    featurizer = init.featurizer() if isinstance(init, Encoder) else None
    if not isinstance(featurizer, BertFeaturizer):
        raise UserError(f"init needs a BERT model, not {init.description}.")
    return featurizer


def _loss_and_accuracy(
    name: str, logits: jax.Array, targets: jax.Array, scored: jax.Array
) -> dict[str, Term]:
    losses, right = -log_probabilities(logits, targets), likeliest(logits) == targets
    return {
        name: Term(losses.sum(where=scored), scored.sum()),
        f"{name}_accuracy": Term(right.sum(where=scored), scored.sum(), weight=0.0),
    }
