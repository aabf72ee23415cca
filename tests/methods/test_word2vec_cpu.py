"""The kernel in C against XLA's step, which has its own tests against the formulas."""

import functools
import platform
import shutil

import jax
import numpy as np
import pytest

from jaxpt.methods import sparse, word2vec_cpu
from jaxpt.methods.blocks import MAX_STEPS, BlockUpdate
from jaxpt.methods.word2vec import TileUpdate
from tests.word_methods import Trainer

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a kernel for the CPU")
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")

CBOW = "word2vec:tiny model.architecture=cbow model.shared_negatives=7 model.dim=100"
SKIPGRAM = "fasttext:tiny optimizer.name=adagrad model.window=7 model.row_multiple=64"


@pytest.fixture
def steps_of(tmp_path, monkeypatch):
    """Lines of every length, common and rare words, and rows that share their counters."""
    random = np.random.default_rng(0)
    lines = (" ".join(f"w{n % 150}" for n in random.zipf(1.2, 1 + n % 23)) for n in range(120))
    (tmp_path / "text").write_text("\n".join(lines))
    monkeypatch.setattr(sparse, "COUNTERS", 64)
    monkeypatch.setattr(word2vec_cpu, "_target", word2vec_cpu._target.__wrapped__)

    def make(settings, kind=None):
        keys = f"data.train={tmp_path / 'text'}", "data.subsample=0", "train.batch_size=384"
        trainer = Trainer(*settings.split(), *keys)
        update, state = trainer.update, jax.device_get(trainer.state)
        for name in ("inputs", "outputs"):  # large enough for scores of either sign to saturate
            shape = state.weights[name].shape
            state.weights[name] = random.normal(0, 1, shape).astype(np.float32)
        update = kind(trainer.method) if kind else update
        rates = np.resize(np.float32([0.02, 0.01, 0.03]), MAX_STEPS)
        data = update.batches(update.read_block(0, 0))

        def take(kind):  # from the block's second step to its last
            loop = jax.jit(functools.partial(kind.take_steps, update))
            arguments = state, data, 1, update.steps_per_epoch - 1, rates
            compiled = loop.lower(*arguments).compile()
            return jax.tree.leaves(compiled(*arguments)), "jaxpt_word2vec" in compiled.as_text()

        return functools.partial(take, type(update)), functools.partial(take, BlockUpdate)

    return make


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


@needs_compiler
@pytest.mark.parametrize("settings", [CBOW, pytest.param(SKIPGRAM, marks=pytest.mark.full)])
def test_the_kernel_takes_xlas_steps_on_any_number_of_threads(steps_of, monkeypatch, settings):
    kernel, plain = steps_of(settings)
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(word2vec_cpu, "core_count", lambda cores=cores: cores)
        found, is_kernel = kernel()
        assert is_kernel
        results.append(found)
    assert_close(results[0], plain()[0])
    for one, several in zip(*results, strict=True):
        np.testing.assert_array_equal(one, several)


@pytest.mark.full
@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86's options")
@pytest.mark.parametrize("settings", [CBOW, SKIPGRAM])
def test_narrower_vectors_give_the_same_steps(steps_of, monkeypatch, settings):
    kernel, plain = steps_of(settings)
    expected, _ = plain()
    for option in ("-mno-avx512f", "-mno-avx"):
        monkeypatch.setenv("CC", f"cc {option}")
        found, is_kernel = kernel()
        assert is_kernel
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "No such file"),
        pytest.param("cc -fno-such-option", "-fno-such-option", marks=needs_compiler),
    ],
)
def test_a_failed_build_says_why(monkeypatch, capsys, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    assert word2vec_cpu._target.__wrapped__(DIM=8) is None
    assert reason in capsys.readouterr().err


@pytest.mark.full
def test_without_a_compiler_xla_takes_the_steps(steps_of, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    kernel, plain = steps_of(CBOW)
    found, is_kernel = kernel()
    assert not is_kernel
    assert_close(found, plain()[0])


class Unmoving(TileUpdate):
    def descend(self, state, *_):
        return state


@pytest.mark.full
@needs_compiler
def test_the_kernel_does_not_bypass_a_changed_step(steps_of):
    own, plain = steps_of(CBOW, Unmoving)
    assert_close(own()[0], plain()[0])
