"""What sharding saves, on eight simulated devices, and that it changes no result."""

import json
import pathlib
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt import sharding as weights
from jaxpt.formats.export import export
from jaxpt.method import Pretrained
from jaxpt.registry import method_class
from jaxpt.sharding import bytes_per_device, make_mesh
from jaxpt.training.state import abstract_state
from jaxpt.training.step import GradientStep
from tests import runs

PAIRS = [("the", " nab will"), ("a", " today")]


def state_bytes(preset, *settings):
    """Per device, as the state is laid out for mesh.fsdp of 1, 2, 4 and 8."""
    config = jaxpt.load_config(preset, [*settings, "precision=float32"])
    kind = method_class(config.method)
    method = kind(config, kind.stand_in_assets(config, Pretrained()))
    is_dense = isinstance(method, jaxpt.Method)
    update = GradientStep(method, method) if is_dense else method.update(make_mesh())
    abstract_model = weights.AbstractModel(method.build)
    meshes = (make_mesh(fsdp=size) for size in (1, 2, 4, 8))
    return [bytes_per_device(abstract_state(abstract_model, update.init, mesh)) for mesh in meshes]


def opened_without_room(path):
    with mock.patch.object(weights, "device_memory", return_value=1000):
        model = jaxpt.load(path)
    arrays = model.weights().values()
    held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
    return model, held / sum(array.nbytes for array in arrays)


def measure(folder):
    run, run_share = opened_without_room(folder / "run")
    export(run, "hf", folder / "hf")
    imported, imported_share = opened_without_room(folder / "hf")
    with jax.set_mesh(make_mesh(2, 2, 2)):
        on_a_cube = jaxpt.load(folder / "hf").generate(["the"], 4)
    return {
        "state": [state_bytes("gpt2:124m"), state_bytes("glove", "data.max_words=1001")],
        "shares": [run_share, imported_share],
        "scores": imported.loglikelihood(PAIRS),
        "texts": [run.generate(["the"], 4), on_a_cube],
    }


@pytest.mark.full
def test_memory_falls_with_fsdp_and_a_model_too_large_for_a_device_is_spread(tmp_path):
    settings = "model.dim=64 model.layers=2 model.context=16 tokenizer.vocab_size=300 train.steps=9"
    corpus = runs.write_corpus(tmp_path / "corpus.txt")
    model = runs.train("gpt2:tiny", tmp_path / "run", f"data.train={corpus}", *settings.split())
    command = [sys.executable, "-m", "tests.test_large_models", str(tmp_path)]
    found = json.loads(runs.on_eight_devices(command))

    for sizes in found["state"]:
        np.testing.assert_allclose(np.divide(sizes[0], sizes), [1, 2, 4, 8], rtol=0.01)
    assert max(found["shares"]) < 0.15
    np.testing.assert_allclose(found["scores"], model.loglikelihood(PAIRS), atol=1e-4)
    assert found["texts"] == [model.generate(["the"], 4)] * 2


if __name__ == "__main__":
    print(json.dumps(measure(pathlib.Path(sys.argv[1]))))
