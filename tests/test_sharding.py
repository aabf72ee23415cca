import json
import sys

from tests import runs

SCRIPT = """
import json, jax, jaxpt
from jaxpt.sharding import make_mesh
from jaxpt.method import Pretrained
from jaxpt.sharding import AbstractModel
from jaxpt.methods.gpt import Gpt
from jaxpt.training.step import GradientUpdate
from jaxpt.training.state import StateLayout

config = jaxpt.load_config("gpt2:tiny", ["data.train=README.md", "precision=float32"])
method, mesh = Gpt(config, Gpt.prepare(config, Pretrained())), make_mesh(2, 2, 2)
layout = StateLayout(AbstractModel(method.build), GradientUpdate(method, method, mesh), mesh)
arrays = layout.checkpointed(layout.start(0, {}))
print(json.dumps({n: a.size // a.addressable_shards[0].data.size for n, a in arrays.items()}))
"""


def test_matrices_and_their_optimizer_state_are_sharded_four_ways_on_a_cube():
    parts = json.loads(runs.on_eight_devices([sys.executable, "-c", SCRIPT]))
    matrices = [name for name in parts if name.endswith(("kernel", "embedding"))]
    assert len(matrices) == 3 * 5  # each weight, and Adam's two moments
    assert {parts[name] for name in matrices} == {4}
