"""A trained or imported ELMo as an `Encoder`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.core.buckets import bucket
from jaxpt.core.encoder import Encoder, split_words
from jaxpt.core.encoding import pad
from jaxpt.core.featurizer import Text
from jaxpt.core.mesh import constrain
from jaxpt.core.method import Batch
from jaxpt.core.weights import weights_of
from jaxpt.layers.lstm import LSTMState
from jaxpt.methods.elmo.featurizer import ElmoFeaturizer
from jaxpt.methods.elmo.network import ElmoEncoder
from jaxpt.text.words import WordSplitter


@jax.jit
@jax.default_matmul_precision("highest")
def _read(encoder: ElmoEncoder, batch: Batch, state: LSTMState) -> tuple[jax.Array, LSTMState]:
    return jax.tree.map(constrain, encoder(batch["spellings"], batch["length"], state))


class ElmoModel(Encoder):
    description = "an ELMo without its softmax"

    def __init__(self, encoder: ElmoEncoder, splitter: WordSplitter) -> None:
        super().__init__(encoder)
        self.encoder, self.splitter = encoder, splitter

    def featurizer(self) -> ElmoFeaturizer:
        return ElmoFeaturizer(self.encoder.spec, self.splitter)

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.encoder)

    def embed(self, sentences: Sequence[Text], *, carry_state: bool = False) -> list[np.ndarray]:
        """Per sentence, an array (layers, words, dim), with the top layer last.

        With `carry_state`, both directions start each sentence in the state in which they left
        the one before, as in the original programs. No state outlives the call.
        """
        if not carry_state:
            return super().embed(sentences)
        featurizer, state, embedded = self.featurizer(), self.encoder.spec.zero_state(1, 2), []
        for units in featurizer.tokenize(split_words(sentences)):
            packed = featurizer.pack(units)
            layers, state = _read(self.encoder, pad([packed], (1, bucket(packed.length))), state)
            embedded.append(np.array(layers)[:, 0, 1 : 1 + len(units)])
        return embedded
