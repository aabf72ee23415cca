import json

import numpy as np
import pytest

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.methods.transformer import Transformer
from jaxpt.utils.errors import UserError
from tests import encoders, runs, translators

COMMON = "data.source=en data.target=xx model.dropout=0 train.steps=300 train.batch_size=32"
SETTINGS = {
    "transformer": "model.dim=32 model.layers=1 optimizer.learning_rate=0.01 tokenizer.kind=words",
    "cove": "model.dim=16 model.layers=1 optimizer.learning_rate=0.02",
}


@pytest.fixture(scope="module", params=SETTINGS)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    keys = [*COMMON.split(), *SETTINGS[request.param].split(), "log.tensorboard=false"]
    keys += [f"data.train={translators.write_pairs(folder / 'train')}", "data.valid_share=0"]
    init = [f"init={encoders.write_vectors(folder / 'v.txt')}"] * (request.param == "cove")
    runs.train(f"{request.param}:tiny", folder / "run", *keys, *init, "checkpoint.every_steps=300")
    return folder


@pytest.mark.full
def test_a_run_translates_and_is_scored(trained, cli):
    prefix = translators.write_pairs(trained / "test", 30, seed=1)
    status, out, _ = cli("eval", trained / "run", "translate", "--data", prefix, "--json")
    result = json.loads(out)
    assert (status, result["examples"]) == (0, 30)
    assert result["metrics"]["bleu"] > 95
    assert "tok:13a" in result["protocol"]["signature"]

    sources = prefix.with_suffix(".en").read_text().splitlines()
    prefix.with_suffix(".en").write_text("\n".join(["", *sources[:29]]))
    status, out, _ = cli("predict", trained / "run", prefix.with_suffix(".en"), "--format", "text")
    assert out.split("\n") == ["", *map(translators.translated, sources[:29]), ""]


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ("transformer:tiny", "model.heads=5", "must divide"),
        ("transformer:tiny", "model.positions=learnt", "Did you mean 'learned'"),
        ("transformer:tiny", "data.target=en", "both en"),
        ("cove:tiny", "seed=0", "init=VECTORS"),
    ],
)
def test_mistakes_are_refused(tmp_path, config, keys, message):
    data = f"data.train={translators.write_pairs(tmp_path / 'train', 3)}"
    with pytest.raises(UserError, match=message):
        runs.train(config, tmp_path / "run", *COMMON.split(), data, keys)


def test_base_has_the_papers_schedule_batch_and_size():
    from jaxpt.optimizers import learning_rates
    from jaxpt.sharding import AbstractModel

    config = jaxpt.load_config("transformer:base")
    method = Transformer(config, Transformer.stand_in_assets(config, Pretrained()))
    steps = np.array([1, 100, 4000, 4001, 90_000])
    expected = 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    np.testing.assert_allclose(learning_rates(config, steps - 1, 100_000), expected, rtol=1e-5)
    assert method.stand_in_batch()["target"].size == pytest.approx(25_000, rel=0.05)
    parameters = sum(array.size for array in AbstractModel(method.build).abstract().values())
    assert parameters == pytest.approx(65e6, rel=0.04)
