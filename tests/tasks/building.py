"""Tasks and their models, made without the runner and without compiling anything."""

import json

import numpy as np

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.registry import method_class
from tests import encoders


def write_pairs(path, labels=(0, 1), count=12):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(encoders.NAMES, 1 + n % 3)) for n in range(count)]
    records = [{"text": t, "text_pair": "who", "label": labels[n % 2]} for n, t in enumerate(texts)]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def built(name, members, *keys):
    """The task over the members, and its model. All weights are random."""
    usual = "init=members", "precision=float32", "head.dim=8", "train.batch_size=4"
    config, kind = jaxpt.load_config(name, [*usual, *keys]), method_class(name)
    task = kind(config, kind.prepare(config, Pretrained(tuple(members))))
    return task, encoders._random(task.build)
