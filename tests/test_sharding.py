import json
import re
import sys

import pytest

from jaxpt.sharding import MESH_AXES, mesh_shape
from jaxpt.utils.accelerators import find_accelerator, peak_flops
from jaxpt.utils.errors import UserError
from tests import runs

SCRIPT = """
import json, jax, jaxpt
from flax import nnx
from jaxpt.sharding import make_mesh
from jaxpt.method import Pretrained
from jaxpt.sharding import AbstractModel
from jaxpt.methods.gpt import Gpt
from jaxpt.training.update import GradientUpdate
from jaxpt.training.state import StateLayout

config = jaxpt.load_config("gpt2:tiny", ["data.train=README.md", "precision=float32"])
method, mesh = Gpt(config, Gpt.prepare(config, Pretrained())), make_mesh(2, 2, 2)
layout = StateLayout(AbstractModel(method.build), GradientUpdate(method, method, mesh), mesh)
arrays = layout.checkpointed(layout.start(0, {}))
parts = {n: a.size // a.addressable_shards[0].data.size for n, a in arrays.items()}
unnamed = AbstractModel(lambda rngs: nnx.Linear(64, 129, rngs=rngs)).abstract(mesh)
print(json.dumps([parts, {n: a.sharding.shard_shape(a.shape) for n, a in unnamed.items()}]))
"""


def test_matrices_and_their_optimizer_state_are_sharded_four_ways_on_a_cube():
    parts, unnamed = json.loads(runs.on_eight_devices([sys.executable, "-c", SCRIPT]))
    matrices = [name for name in parts if name.endswith(("kernel", "embedding"))]
    assert len(matrices) == 3 * 5  # each weight, and Adam's two moments
    assert {parts[name] for name in matrices} == {4}
    assert unnamed == {"kernel": [32, 129], "bias": [129]}


@pytest.mark.parametrize(
    ("sizes", "heads", "batch", "fault"),
    [
        ((-1, 3, 1), 12, 16, "does not fit 8 device"),
        ((-1, -1, 1), None, 16, "does not fit 8 device"),
        ((0, 1, 1), None, None, "does not fit 8 device"),
        ((2, 2, 1), None, 6, "does not fit 8 device"),
        ((1, 1, 8), 12, 16, "does not divide the model's 12 heads"),
        ((-1, 2, 2), 25, 16, "does not divide the model's 25 heads"),
        ((-1, 1, 1), 12, 4, "A batch of 4 does not divide among 8"),
        ((-1, 2, 1), None, 12, "A batch of 12 does not divide among 8"),
    ],
)
def test_a_mesh_is_refused_with_remedies_that_work(sizes, heads, batch, fault):
    asked = dict(zip(MESH_AXES, sizes, strict=True))
    with pytest.raises(UserError, match=fault) as refusal:
        mesh_shape(asked, 8, heads, batch)
    remedies = str(refusal.value).rpartition(". ")[2].split("would work")[:-1]
    assert remedies
    for remedy in remedies:
        changes = {key: int(value) for key, value in re.findall(r"\.(\w+)=(\d+)", remedy)}
        data, fsdp, model = mesh_shape(asked | changes, 8, heads, changes.get("batch_size", batch))
        assert data * fsdp * model == 8


@pytest.mark.parametrize(
    ("name", "google_name", "chips", "hosts"),
    [
        ("v5e-8", "v5litepod-8", 8, 1),
        ("v5e-16", "v5litepod-16", 16, 4),
        ("v4-8", "v4-8", 4, 1),
        ("v5p-128", "v5p-128", 64, 16),
        ("v6e-256", "v6e-256", 256, 64),
    ],
)
def test_accelerators_go_by_either_name(name, google_name, chips, hosts):
    found = find_accelerator(google_name)
    assert found == find_accelerator(name)
    assert (found.name, found.chips, found.hosts) == (name, chips, hosts)


def test_a_device_name_that_begins_another_has_its_own_peak():
    assert peak_flops("TPU v5") > 2 * peak_flops("TPU v5 lite")
    assert peak_flops("cpu") is None
