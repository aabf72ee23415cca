"""The keys that say how a task reads its encoder, on tasks that are built but not run."""

import json

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.layers.mix import LayerMix, MixSpec
from jaxpt.method import Context, Pretrained
from jaxpt.sharding import AbstractModel, weights_of
from jaxpt.tasks.base import split
from tests import encoders
from tests.tasks.building import built, write_pairs


@pytest.fixture(scope="module")
def gpt():
    return encoders.gpt()


@pytest.fixture
def scores(tmp_path):
    return f"data.train={write_pairs(tmp_path / 'scores.jsonl', labels=(0.5, 2))}"


@pytest.mark.parametrize("top_only", [False, True])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_the_mix_is_elmos_formula(top_only, layer_norm):
    abstract_model = AbstractModel(
        lambda _: LayerMix(3, MixSpec(top_only, layer_norm, scaled=True))
    )
    shares = np.float32([1] if top_only else [0.2, 0.3, 0.5])
    mix = abstract_model.merge({"logits": np.log(shares) + 1, "scale": np.float32(1.5)})
    h = np.float32(np.random.default_rng(0).normal(2, 3, (3, 1, 2, 8)))
    mixed = jax.jit(LayerMix.__call__)(mix, h)
    if layer_norm:
        h = (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)
    expected = 1.5 * (h[-1] if top_only else np.tensordot(shares, h, 1))
    np.testing.assert_allclose(mixed, expected, atol=1e-4)


def test_a_stack_reports_the_mix_of_each_member_that_has_layers(gpt, scores):
    task, model = built("classify", [encoders.vectors(), gpt], scores)
    reported = task.publish(model).layer_weights()
    assert list(reported) == [f"mix/encoder1/{name}" for name in ("0", "1", "2", "gamma")]
    assert sum(list(reported.values())[:3]) == pytest.approx(1)
    task, model = built("classify", [encoders.vectors(), gpt], scores, "encoder.mix=top")
    assert list(task.publish(model).layer_weights()) == ["mix/encoder1/gamma"]


def test_a_run_from_before_these_keys_has_the_weights_and_the_loss_that_it_had(gpt, scores):
    task, _ = built("classify", [encoders.vectors(), gpt], scores, "encoder.frozen=false")
    config, assets = task.config.unlock(), dict(task.assets)
    for key in ("auxiliary_weight", "both_orders", "mix", "layer_norm", "cache_gb"):
        del config.encoder[key]
    del config.data["train_examples"]
    assets["stack.json"] = json.dumps({"format": 1, "members": ["vectors", "gpt"]}).encode()
    older = type(task)(config, assets)
    mixes = [name for name in AbstractModel(older.build).names() if "mix" in name]
    assert mixes == ["encoder.mix.0.logits", "encoder.mix.1.logits", "mix.logits"]
    assert older.scalars() == {}
    assert older.dataset().batch(0, range(4))["real"].shape == (4, 1)


def test_the_encoders_loss_is_weighted_at_run_time_and_absent_without_a_weight(gpt, scores):
    task, model = built("classify", [gpt], scores, "encoder.auxiliary_weight=0.25")
    assert task.scalars() == {"encoder.auxiliary_weight": 0.25}
    batch = task.dataset().batch(0, range(4))

    def weights(model, scalars):
        return {n: t.weight for n, t in task.loss(model, batch, Context(None, scalars)).items()}

    assert sorted(jax.jit(weights)(model, {"encoder.auxiliary_weight": 3.0}).values()) == [1, 3]
    assert list(jax.eval_shape(weights, model, {})) == ["score"]


def test_a_weight_that_could_have_no_effect_is_refused(gpt, scores):
    with pytest.raises(jaxpt.UserError, match="frozen"):
        built("classify", [gpt], scores, "encoder.auxiliary_weight=1", "encoder.frozen=true")
    task, model = built("classify", [encoders.bert()], scores, "encoder.auxiliary_weight=1")
    batch = task.dataset().batch(0, range(4))
    with pytest.raises(jaxpt.UserError, match="no loss of its own"):
        jax.eval_shape(lambda model: task.loss(model, batch, Context(None, task.scalars())), model)


def test_gpt_reads_similarity_in_both_orders_and_other_pairs_in_one(gpt, scores, tmp_path):
    task, model = built("classify", [gpt], scores)
    pairs = [("ada saw", "bo"), ("bo", "ada saw"), ("ada saw", "cy")]
    one, swapped, other = (r["prediction"] for r in task.publish(model).predict(pairs))
    assert one == pytest.approx(swapped, abs=1e-5)
    assert one != pytest.approx(other, abs=1e-5)
    classes = f"data.train={write_pairs(tmp_path / 'classes.jsonl')}"
    assert not built("classify", [gpt], classes)[0].config.encoder.both_orders
    assert not built("classify", [encoders.bert()], scores)[0].config.encoder.both_orders


def test_without_pretraining_frozen_word_vectors_are_drawn(scores):
    vectors = encoders.vectors()
    task, model = built("classify", [vectors], scores, "encoder.pretrained=false")
    assert task.config.encoder.frozen
    assert task.first_weights(Pretrained((vectors,))) == {}
    assert weights_of(model)["encoder.vectors"].shape == vectors.vectors.shape


def test_samples_grow_by_adding_examples_and_hold_out_the_same():
    def parts(*keys):
        return split(jaxpt.load_config("classify", keys), range(100))

    few, more, every = (parts(f"data.train_examples={n}") for n in (5, 20, 1000))
    assert [len(part.training) for part in (few, more, every)] == [5, 20, 90]
    assert set(few.training) < set(more.training) < set(range(100)) - set(few.held_out)
    assert few.held_out == more.held_out == parts().held_out
    assert parts("data.train_examples=5", "seed=1").training != few.training
