"""Flair: two independent LSTM language models over characters, one in each direction.

    loss = - mean over t of log P(character t | characters before t)
           - mean over t of log P(character t | characters after t)

Each row of a batch continues that of the last one, from the state that it left. Gradients stop
there. Akbik, Blythe and Vollgraf (2018), "Contextual String Embeddings for Sequence Labeling".
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.core.weights import Carry
from jaxpt.data.character_store import character_store
from jaxpt.data.corpus import Corpus, require_corpus, training_corpus
from jaxpt.data.streams import Streams
from jaxpt.layers.basic import log_probabilities
from jaxpt.layers.dropout import fold
from jaxpt.layers.lstm import LSTMState
from jaxpt.methods.flair.featurizer import FlairFeaturizer
from jaxpt.methods.flair.model import FlairEncoder, flair_model
from jaxpt.methods.flair.network import DIRECTIONS, FlairNetwork, FlairSpec
from jaxpt.text.characters import Alphabet

_ALPHABET = "alphabet.json"
_SIZES = ("dim", "layers", "embedding_dim", "output_dim")


class CarriedNetwork(nnx.Module):
    """The network, and the state in which each row of the last batch left it."""

    def __init__(self, network: FlairNetwork, spec: FlairSpec, rows: int) -> None:
        self.network = network
        shape = rows, len(spec.directions), spec.layers, len(LSTMState._fields), spec.dim
        self.carry = Carry(jnp.zeros(shape))


class Flair(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.alphabet = Alphabet.from_bytes(assets[_ALPHABET])
        self.spec = FlairSpec(**config.model.to_dict())

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        require_corpus(config.data.train)
        sizes = (f"model.{key}" for key in _SIZES)
        require_range(config, *sizes, "data.length", "data.valid_limit", at_least=1)
        require_range(config, "tokenizer.vocab_size", at_least=4)
        require_range(config, "model.embedding_deviation", at_least=0)
        require_range(config, "model.dropout", "data.valid_share", at_least=0, below=1)
        shares = "data.spaced_share", "data.recased_share", "train.reset_share"
        require_range(config, *shares, at_least=0, at_most=1)
        for direction in config.model.directions or [""]:
            require_choice("model.directions", direction, DIRECTIONS)

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = training_corpus(config.data)
        if pretrained.inits:
            alphabet = _adopt(config, pretrained)
        else:
            alphabet = Alphabet.count(corpus.texts(), config.tokenizer.vocab_size)
        return {_ALPHABET: alphabet.to_bytes()}

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        if pretrained.inits:
            return cls.prepare(config, pretrained)
        characters = [chr(code) for code in range(config.tokenizer.vocab_size)]
        return {_ALPHABET: Alphabet(characters).to_bytes()}

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        weights = (init.weights() for init in pretrained.inits)
        return {f"network.{name}": value for each in weights for name, value in each.items()}

    def dataset(self) -> Dataset:
        data = self.config.data
        train = character_store(
            Corpus(data.train, data.text_field),
            self.alphabet,
            spaced_share=data.spaced_share,
            recased_share=data.recased_share,
        )
        if not data.valid:
            return Streams(self.config, train, None)
        valid = character_store(Corpus(data.valid, data.text_field), self.alphabet)
        return Streams(self.config, train, valid)

    def build(self, rngs: nnx.Rngs) -> CarriedNetwork:
        precision = self.config.precision
        network = FlairNetwork(self.spec, len(self.alphabet), precision, rngs, decoder=True)
        return CarriedNetwork(network, self.spec, self.config.train.batch_size)

    def loss(self, model: CarriedNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        terms, last_states = {}, []
        carried = jnp.moveaxis(model.carry[...], 0, -2)
        if (reset_keys := fold(context.keys, len(DIRECTIONS))) is not None:
            # Encoding starts from zeros. A model that never does may come to need a warm state.
            draws = jax.vmap(jax.random.uniform)(reset_keys)
            carried = jnp.where(draws[:, None] < context.scalars["reset_share"], 0, carried)
        for index, (direction, reader) in enumerate(model.network.models().items()):
            ids, state = batch[direction], [LSTMState(*layer) for layer in carried[index]]
            outputs, state = reader(ids[:, :-1], state, fold(context.keys, index))
            losses = -log_probabilities(reader.logits(outputs), ids[:, 1:])
            terms[direction] = Term(losses.sum(where=batch["mask"]), batch["mask"].sum())
            last_states.append(jax.lax.stop_gradient(state))
        model.carry[...] = jnp.moveaxis(jnp.array(last_states), -2, 0)
        return terms

    def scalars(self) -> dict[str, float]:
        return {"reset_share": self.config.train.reset_share}

    def publish(self, model: CarriedNetwork) -> Model:
        return flair_model(model.network, FlairFeaturizer(self.spec, self.alphabet))


def _adopt(config: ConfigDict, pretrained: Pretrained) -> Alphabet:
    """Takes the sizes and directions of `init`, which may be one model for each direction."""
    found = [init.featurizer() for init in pretrained.inits if isinstance(init, FlairEncoder)]
    directions = [direction for each in found for direction in each.spec.directions]
    if len(found) < len(pretrained.inits) or len(set(directions)) < len(directions):
        raise UserError("init must be one Flair model, or a forward and a backward one.")
    sizes = [{key: getattr(each.spec, key) for key in _SIZES} for each in found]
    if sizes[0] != sizes[-1] or found[0].alphabet.items != found[-1].alphabet.items:
        raise UserError("The two models of init differ in sizes or characters. Train each alone.")
    config.model.update(sizes[0], directions=tuple(sorted(directions, key=DIRECTIONS.index)))
    config.tokenizer.vocab_size = len(found[0].alphabet)
    return found[0].alphabet
