import jax
import pytest

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.training import precision, train
from jaxpt.utils.errors import Interrupted
from tests import runs

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about a CPU's precision")
ZEN_5, ZEN_3 = "flags : avx2 avx512f avx512_bf16\n", "flags : avx2\n"


def gpt(folder, dim, *overrides):
    corpus = runs.write_corpus(folder / "corpus.txt")
    sizes = f"model.dim={dim}", "model.layers=1", "model.heads=2", "model.context=32"
    rest = "tokenizer.vocab_size=280", "train.batch_size=4", "train.steps=5", f"data.train={corpus}"
    return jaxpt.load_config("gpt2:tiny", [*sizes, *rest, *overrides])


@pytest.mark.parametrize(
    ("features", "dim", "asked", "expected"),
    [
        (ZEN_5, 384, "auto", "bfloat16"),
        (ZEN_5, 128, "auto", "float32"),
        (ZEN_3, 384, "auto", "float32"),
        (ZEN_5, 384, "float32", "float32"),
    ],
)
def test_auto_is_bfloat16_where_it_is_faster(monkeypatch, tmp_path, features, dim, asked, expected):
    monkeypatch.setattr(precision, "processor_features", lambda: features)
    kind, config, _ = train.check(gpt(tmp_path, dim, f"precision={asked}"))
    assert train.resolve(kind, config, Pretrained())[0].precision == expected


@pytest.mark.full
def test_a_run_resumes_in_bfloat16_on_a_processor_without_it(monkeypatch, tmp_path):
    config = gpt(tmp_path, 384)
    exact = jaxpt.train(gpt(tmp_path, 384, "precision=float32"), tmp_path / "float32").weights()
    monkeypatch.setattr(precision, "processor_features", lambda: ZEN_5)
    whole = jaxpt.train(config, tmp_path / "whole").weights()
    with runs.signal_after(1), pytest.raises(Interrupted):
        jaxpt.train(config, tmp_path / "parts")
    assert runs.saved_steps(tmp_path / "parts")[-1] < 5
    monkeypatch.setattr(precision, "processor_features", lambda: ZEN_3)
    resumed = jaxpt.train(config, tmp_path / "parts").weights()
    assert all((resumed[name] == whole[name]).all() for name in whole)
    assert any((exact[name] != whole[name]).any() for name in whole)
