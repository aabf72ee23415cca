"""ELMo: forward and backward LSTM language models that share a character CNN and a softmax.

    loss = - mean over t of [log P(word t | words before t) + log P(word t | words after t)] / 2

Peters, Neumann, Iyyer, Gardner, Clark, Lee and Zettlemoyer (2018), "Deep contextualized word
representations".
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.data.corpus import Corpus, require_corpus, training_corpus
from jaxpt.data.word_store import WordStore, word_store
from jaxpt.layers.character_cnn import ACTIVATIONS
from jaxpt.methods.elmo.batches import SentenceStreams
from jaxpt.methods.elmo.featurizer import SPLITTER_FILE, ElmoFeaturizer
from jaxpt.methods.elmo.language_model import ElmoLanguageModel
from jaxpt.methods.elmo.network import ElmoNetwork, ElmoSpec
from jaxpt.methods.elmo.words import RESERVED
from jaxpt.text.stand_ins import stand_in_words
from jaxpt.text.vocabulary import Vocabulary
from jaxpt.text.words import RULES, WordSplitter

_VOCABULARY_FILE = "vocabulary.json"


class Elmo(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.splitter = WordSplitter.from_bytes(assets[SPLITTER_FILE])
        self.vocabulary = Vocabulary.from_bytes(assets[_VOCABULARY_FILE])

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        model = config.model
        require_corpus(config.data.train)
        require_choice("data.words", config.data.words, RULES)
        require_choice("model.activation", model.activation, ACTIVATIONS)
        counts = ("data.length", "data.min_count", "data.max_words", "data.valid_limit")
        sizes = ("model.layers", "model.character_dim", "objective.negatives")
        require_range(config, *counts, *sizes, at_least=1)
        require_range(config, "model.highways", at_least=0)
        require_range(config, "model.max_characters", at_least=3)
        require_range(config, "model.cell_clip", "model.projection_clip", above=0)
        require_range(config, "model.dropout", "data.valid_share", at_least=0, below=1)
        if not are_filters(model.filters, model.max_characters):
            raise UserError(
                "model.filters must be pairs of a width, up to model.max_characters, and a number "
                f"of channels, such as [[1,32],[2,64]], not {model.filters}."
            )
        # The original leaves out a projection that does not narrow, and could not read an export.
        channels = sum(count for _, count in model.filters)
        if not config.init and model.dim >= min(model.cells, channels):
            raise UserError(
                f"model.dim={model.dim} must be less than model.cells={model.cells} and than the "
                f"{channels} channels of model.filters, because both are projected down to it."
            )

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        data = config.data
        corpus = training_corpus(config.data)
        splitter, vocabulary = _adopt(config, pretrained.init)
        if vocabulary is None:
            vocabulary = word_store(corpus, splitter).vocabulary(data.min_count, data.max_words)
        return _assets(splitter, vocabulary)

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        splitter, vocabulary = _adopt(config, pretrained.init)
        if vocabulary is None:
            words = stand_in_words(config.data.max_words)
            vocabulary = Vocabulary(words, np.ones(len(words)))
        return _assets(splitter, vocabulary)

    def dataset(self) -> Dataset:
        data = self.config.data

        def store(source: Any) -> WordStore:
            return word_store(Corpus(source, data.text_field), self.splitter)

        valid = store(data.valid) if data.valid else None
        return SentenceStreams(self.config, self.vocabulary, store(data.train), valid)

    def build(self, rngs: nnx.Rngs) -> ElmoNetwork:
        config, words = self.config, RESERVED + len(self.vocabulary)
        spec = ElmoSpec(**config.model)
        return ElmoNetwork(spec, words, config.train.batch_size, config.precision, rngs)

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The encoder, and the softmax if `init` has one. The carried state starts at zero."""
        assert isinstance(init, Encoder)
        weights = {name: w for name, w in init.weights().items() if name.startswith("softmax.")}
        return weights | {f"encoder.{name}": w for name, w in init.encoder_weights().items()}

    def loss(self, model: ElmoNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        states = model.read_on(batch["spellings"], context.keys)
        states, targets = states.reshape(-1, states.shape[-1]), batch["targets"].reshape(-1)
        if context.keys is None:
            losses = model.softmax.loss(states, targets)
        else:
            count, key = self.config.objective.negatives, jax.random.key(batch["sample"][0])
            losses = model.softmax.sampled_loss(states, targets, count, key)
        losses, scored = losses.reshape(batch["targets"].shape), batch["scored"]
        return {
            name: Term(losses[:, way].sum(where=scored), scored.sum(), weight=0.5)
            for way, name in enumerate(("forward", "backward"))
        }

    def publish(self, model: ElmoNetwork) -> Model:
        return ElmoLanguageModel(model, self.splitter, self.vocabulary)


def are_filters(value: Any, max_characters: int) -> bool:
    """Whether it is a list of (width, channels)."""

    def is_pair(pair: Any) -> bool:
        is_list = isinstance(pair, list | tuple) and len(pair) == 2
        return is_list and all(type(n) is int and n > 0 for n in pair) and pair[0] <= max_characters

    return isinstance(value, list | tuple) and bool(value) and all(map(is_pair, value))


def _adopt(config: ConfigDict, init: Model | None) -> tuple[WordSplitter, Vocabulary | None]:
    """Gives the config the sizes of `init`. One that has a softmax also decides the words."""
    if init is not None:
        featurizer = init.featurizer() if isinstance(init, Encoder) else None
        if not isinstance(featurizer, ElmoFeaturizer):
            raise UserError(f"init needs an ELMo model, not {init.description}.")
        sizes = dataclasses.asdict(featurizer.spec)
        config.model.update({key: value for key, value in sizes.items() if key != "dropout"})
    if isinstance(init, ElmoLanguageModel):
        config.data.words = init.splitter.rule
        return init.splitter, init.vocabulary
    return WordSplitter(config.data.words, lowercase=False), None


def _assets(splitter: WordSplitter, vocabulary: Vocabulary) -> Assets:
    return {SPLITTER_FILE: splitter.to_bytes(), _VOCABULARY_FILE: vocabulary.to_bytes()}
