import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.bench import formulas
from jaxpt.layers.character_cnn import CharacterCnn, _distinct
from jaxpt.sharding import weights_of
from tests.encoders import _random

SIZE = 30


def plain(cnn, words):
    return formulas.character_cnn(weights_of(cnn), words, jnp.tanh)


def spellings():
    """Six blocks' worth, whose longest words lie on either side of each span, with repeats."""
    random = np.random.default_rng(0)
    lengths = np.repeat([SIZE, 28, 24, 23, 12, 11, 4], [30, 34, 64, 64, 64, 40, 24])
    words = random.integers(1, 20, (len(lengths), SIZE)) * (np.arange(SIZE) < lengths[:, None])
    return random.permutation(np.concatenate([words, words[::5]]))


def test_values_and_gradients_equal_the_plain_formula():
    settings = {"filters": [[1, 4], [4, 9]], "highways": 1, "activation": "tanh"}
    cnn = _random(lambda rngs: CharacterCnn(20, 2, 3, rngs, dtype="float32", **settings))

    def measured(function):
        def loss(cnn, words):
            vectors = function(cnn, words)
            return jnp.sin(vectors).mean(), vectors

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(cnn, spellings()))

    for ours, expected in zip(measured(CharacterCnn.__call__), measured(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_each_distinct_word_takes_one_row():
    words = spellings()
    distinct, places = jax.device_get(jax.jit(_distinct, static_argnums=1)(words, len(words)))
    np.testing.assert_array_equal(distinct[places], words)
    assert distinct.any(-1).sum() == len(np.unique(words, axis=0)) < len(words)
