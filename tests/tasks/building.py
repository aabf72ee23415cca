"""Tasks and their models, made without the runner and without compiling anything."""

import json

import numpy as np

import jaxpt
from jaxpt.encoder import Encoder
from jaxpt.layers.mix import MixSpec
from jaxpt.method import Pretrained
from jaxpt.methods.stack import stack_of
from jaxpt.presets import checked
from jaxpt.registry import method_class
from tests import encoders


def write_pairs(path, labels=(0, 1), count=12):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(encoders.NAMES, 1 + n % 3)) for n in range(count)]
    records = [{"text": t, "text_pair": "who", "label": labels[n % 2]} for n, t in enumerate(texts)]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def built(name, members, *keys, with_network=True):
    """The task over the members, and its model. All weights are random."""
    usual = "init=members", "precision=float32", "head.dim=8", "train.batch_size=4"
    config, kind = checked(jaxpt.load_config(name, [*usual, *keys])), method_class(name)
    task = kind(*kind.resolve(config, Pretrained(tuple(members))))
    return task, encoders._random(task.build) if with_network else None


def stacked(members):
    """The encoders side by side, as a task reads them. One alone comes back as it is."""
    if len(members) == 1:
        return members[0]
    methods, networks = zip(*(member.as_encoder() for member in members), strict=True)
    stack = stack_of(methods, MixSpec())
    return Encoder(stack.around(networks), stack)
