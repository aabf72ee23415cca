"""GPT-3's presets, batch ramp and mix of corpora."""

import numpy as np
import pytest

import jaxpt
from jaxpt.data.datasets import BatchRamp
from jaxpt.method import Pretrained
from jaxpt.methods.gpt import Gpt
from jaxpt.optimizers import learning_rates
from jaxpt.presets import checked
from jaxpt.sharding import AbstractModel


def test_the_ramp_counts_what_its_steps_take():
    ramp = BatchRamp(first=4, full=50, steps=21)
    sizes = [ramp.size(step) for step in range(30)]
    assert (sizes[0], sizes[21], sizes) == (4, 50, sorted(sizes))
    assert sizes[20] < 50
    assert all(size % 4 == 0 for size in sizes[:21])
    for step in range(1, 30):
        assert ramp.examples_before(step) == sum(sizes[:step])
        assert ramp.steps_for(sum(sizes[:step])) == ramp.steps_for(sum(sizes[:step]) - 1) == step


@pytest.mark.parametrize(("variant", "weights"), [("125m", 125e6), ("175b", 174.6e9)])
def test_a_preset_has_the_papers_size_and_schedule(variant, weights):
    config = jaxpt.load_config(f"gpt3:{variant}")
    method = Gpt(config, Gpt.stand_in_assets(config, Pretrained()))
    found = sum(array.size for array in AbstractModel(method.build).abstract().values())
    assert found == pytest.approx(weights, rel=0.005)

    train = config.train
    ramp = BatchRamp(train.first_batch_size, train.batch_size, train.ramp_steps)
    assert ramp.size(0) * 2048 == 32768
    assert ramp.examples_before(train.steps) * 2048 == pytest.approx(300e9, rel=1e-4)
    steps = np.array([ramp.steps_for(tokens / 2048) for tokens in (375e6, 260e9, 290e9)])
    shares = learning_rates(config, steps, train.steps) / config.optimizer.learning_rate
    np.testing.assert_allclose(shares, [1, 0.1, 0.1], rtol=2e-3)


def test_corpora_are_seen_by_weight_and_each_without_repeats(tmp_path):
    random = np.random.default_rng(0)
    for name, size in (("abcdefgh", 400), ("12345678", 4000)):
        (tmp_path / name).write_text("".join(random.choice(list(name), size)))
    settings = [f"data.train=[{tmp_path}/abcdefgh,{tmp_path}/12345678]", "data.weights=[3,1]"]
    settings += ["tokenizer.vocab_size=257", "data.length=8", "data.valid_share=0"]
    config = jaxpt.load_config("gpt3:tiny", [*settings, "train.ramp_steps=4"])
    method = Gpt(config, Gpt.prepare(config, Pretrained()))
    dataset = method.dataset()
    batches = [dataset.batch(step, range(dataset.batch_size(step)))["inputs"] for step in range(6)]
    texts = [method.tokenizer.decode(row) for batch in batches for row in batch]
    assert (len(texts), len(set(texts))) == (64, 64)
    assert sum(text.isalpha() for text in texts) == 48
    np.testing.assert_array_equal(dataset.batch(5, range(3, 9))["inputs"], batches[5][3:9])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.weights=[1]", r"1 weight\(s\) for the 2 source"),
        ("data.weights=[1,0]", "above 0"),
        ("data.weights=[1,much]", "above 0"),
        ("train.first_batch_size=none", "size to start from"),
        ("model.window=0", "at least 1"),
    ],
)
def test_mistakes(setting, message):
    with pytest.raises(jaxpt.UserError, match=message):
        checked(jaxpt.load_config("gpt3:tiny", ["data.train=[a,b]", setting]))
