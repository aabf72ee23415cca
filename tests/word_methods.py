"""Helpers for the tests of word2vec, GloVe and fastText."""

import jax
import numpy as np

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.models import unit_length
from jaxpt.registry import method_class
from jaxpt.sharding import AbstractModel, make_mesh
from jaxpt.training.state import StateLayout

TOPICS = [[f"{c}ology" for c in "abcdefghij"], [f"{c}esque" for c in "klmnopqrst"]]


def write_topics(path, lines, seed=0):
    """Lines of ten random words, from each topic in turn."""
    random = np.random.default_rng(seed)
    path.write_text("\n".join(" ".join(random.choice(TOPICS[i % 2], 10)) for i in range(lines)))
    return path


def topic_gap(model):
    """The mean cosine between words of one topic, less that between topics."""
    one, other = (unit_length(model[topic]) for topic in TOPICS)
    return (one @ one.T)[np.triu_indices(10, 1)].mean() - (one @ other.T).mean()


def resolved(preset, *overrides, init=None):
    """The method of a preset, with the assets and keys that follow from its data."""
    config = jaxpt.load_config(preset, overrides)
    kind, pretrained = method_class(config.method), Pretrained(() if init is None else (init,))
    return kind(*kind.resolve(kind.config_class.of(config), pretrained))


class Trainer:
    """Drives a method at a constant learning rate without a run folder, so tests see its state."""

    def __init__(self, preset, *overrides, init=None):
        self.method = resolved(preset, *overrides, init=init)
        self.mesh, self.abstract_model = make_mesh(), AbstractModel(self.method.build)
        self.step, self.losses = 0, []
        with jax.set_mesh(self.mesh):
            self.update = self.method.update(self.mesh)
            given = {} if init is None else self.method.warm_start(init)
            self.state = StateLayout(self.abstract_model, self.update, self.mesh).start(0, given)

    def train(self, steps=None):
        config = self.method.config
        stop = self.step + (steps or self.update.steps_for(config.train.epochs))
        with jax.set_mesh(self.mesh):
            while self.step < stop:
                count = min(self.update.steps_per_call(self.step), stop - self.step)
                learning_rates = np.full(count, config.optimizer.learning_rate)
                self.state, measures = self.update.advance(self.state, self.step, learning_rates)
                term = jax.device_get(measures.terms["loss"])
                self.losses.extend(term.total[:count] / np.maximum(term.count[:count], 1))
                self.step += count
        return self

    def model(self):
        return self.method.as_model(self.abstract_model.merge(self.state.weights))
