"""A regression that compiles at once, and uses every part of the method contract."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpt
from jaxpt.layers.basic import dropout
from jaxpt.sharding import Frozen

TRUE_KERNEL = np.array([1.0, -2.0, 0.5], np.float32)


def get_config():
    config = jaxpt.base_config("toy_method.py:Toy")
    config.model.update(dropout=0.1, size_weight=0.01, memory=0.1)
    config.data.update(poisoned_step=-1, longer_from=10**9)
    config.train.update(batch_size=8, steps=20)
    config.optimizer.update(name="adam", learning_rate=0.1)
    config.log.update(every_steps=1, tensorboard=False)
    return config


class Network(nnx.Module):
    def __init__(self, rows, rngs):
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), (3,)))
        self.bias = nnx.Param(jnp.ones(()))
        self.gain = Frozen(1 + jax.random.uniform(rngs.params(), ()))
        self.previous = jaxpt.Carry(jnp.zeros(rows))
        self.seen = nnx.BatchStat(jnp.zeros(()))


class Points(jaxpt.Dataset):
    examples = 40

    def batch(self, step, rows):
        length = 100 if step >= self.config.data.longer_from else 50
        x = np.random.default_rng([self.config.seed, step]).normal(size=(8, length, 3))
        y = x @ TRUE_KERNEL * (np.nan if step == self.config.data.poisoned_step else 1)
        # Rows differ widely in their number of targets, and so do micro-batches.
        mask = np.arange(length) < np.array([1, 50, 1, 0, 2, 0, 1, 0])[:, None]
        return {"x": np.float32(x[rows]), "y": np.float32(y[rows]), "mask": mask[rows]}

    def validation(self):
        return [self.batch(10**6, range(8))]


class Toy(jaxpt.Method):
    def dataset(self):
        return Points(self.config)

    def build(self, rngs):
        return Network(self.config.train.batch_size, rngs)

    def scalars(self):
        return {"size_weight": self.config.model.size_weight}

    def loss(self, model, batch, context):
        x = dropout(batch["x"], self.config.model.dropout, context.keys)
        guess = model.gain[...] * (x @ model.kernel[...]) + model.bias[...]
        guess += self.config.model.memory * model.previous[...][:, None]
        model.previous[...] = batch["y"][:, 0]
        model.seen[...] += len(x)
        errors = jnp.square(guess - batch["y"]).sum(where=batch["mask"])
        return {
            "error": jaxpt.Term(errors, batch["mask"].sum()),
            "size": jaxpt.Term(
                jnp.square(guess[:, 0]).sum(), len(x), context.scalars["size_weight"]
            ),
        }
