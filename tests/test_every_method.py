"""What the runner promises of every method. A new method adds one line to METHODS."""

import shutil

import numpy as np
import pytest

import jaxpt
from tests import runs, translators

WORDS = "data.subsample=0 train.batch_size=256"
TRANSFORMER = (
    "model.dim=32 model.layers=2 model.heads=2 model.dropout=0.1 model.attention_dropout=0.1 "
    "train.batch_size=8 optimizer.learning_rate=0.01"
)
ALL_DATA = "mesh.data=8"
CUBE = "mesh.data=2 mesh.fsdp=2 mesh.model=2"

# config, overrides, mesh on eight devices
METHODS = {
    "skipgram": ("word2vec:tiny", WORDS, "mesh.data=2 mesh.fsdp=4"),
    "cbow": ("word2vec:tiny", f"{WORDS} model.architecture=cbow optimizer.name=adagrad", ALL_DATA),
    "hierarchical": (
        "word2vec:tiny",
        f"{WORDS} model.objective=hierarchical_softmax model.window=1 optimizer.learning_rate=0.5",
        ALL_DATA,
    ),
    "fasttext": ("fasttext:tiny", WORDS, ALL_DATA),
    "glove": ("glove:tiny", "train.batch_size=256", ALL_DATA),
    "flair": ("flair:tiny", "model.dim=16 model.dropout=0.1 train.batch_size=8", CUBE),
    "gpt2": ("gpt2:tiny", f"{TRANSFORMER} model.context=16 tokenizer.vocab_size=300", CUBE),
    "gpt": ("gpt:tiny", f"{TRANSFORMER} model.context=16 tokenizer.vocab_size=300", CUBE),
    "gpt3": (
        "gpt3:tiny",
        f"{TRANSFORMER} model.context=16 tokenizer.vocab_size=300 model.window=4 "
        "train.first_batch_size=4 optimizer.eps=1e-6",  # for the keys' biases, as below
        CUBE,
    ),
    "modern": (
        "modern:tiny",
        f"{TRANSFORMER} model.context=16 tokenizer.vocab_size=300 model.heads=4 model.kv_heads=2 "
        "model.window=4 model.value_embeddings=true model.norm_gains=true schedule.warmup=5",
        CUBE,
    ),
    "hybrid": (
        "modern:tiny",
        f"{TRANSFORMER} model.context=16 tokenizer.vocab_size=300 schedule.warmup=5 "
        "objective.kind=hybrid objective.causal_share=0.25 optimizer.ema_decay=0.5",
        "mesh.fsdp=2 mesh.data=4",
    ),
    "elmo": (
        "elmo:tiny",
        "model.layers=1 model.dim=16 model.cells=32 model.filters=[[1,8],[3,24]] model.dropout=0.1 "
        "model.max_characters=12 objective.negatives=32 train.batch_size=8 data.length=10",
        CUBE,
    ),
    # A key's bias has no gradient, and the paper's ε would turn its rounding errors into steps.
    "transformer": (
        "transformer:tiny",
        f"{TRANSFORMER} model.layers=1 model.mlp_dim=32 optimizer.eps=1e-6",
        CUBE,
    ),
    "cove": (
        "cove:tiny",
        "init=FOLDER/vectors.txt model.dim=8 train.batch_size=8 optimizer.learning_rate=0.02",
        CUBE,
    ),
    "bert": ("bert:tiny", f"{TRANSFORMER} data.length=16 data.final_share=0", CUBE),
    "outside": (str(runs.ROOT / "examples" / "next_byte.py"), "train.batch_size=64", ALL_DATA),
}
STEPS = 80  # past the first epoch of every method that has epochs
TRANSLATORS = ("transformer", "cove")
# These GPTs share nearly all of their code with gpt2, and translators are slow to compile.
ONLY_IN_FULL = ("gpt", "gpt3", "modern", "hybrid", "elmo", "flair", *TRANSLATORS)


def marks(name):
    return [pytest.mark.xdist_group(name), *[pytest.mark.full] * (name in ONLY_IN_FULL)]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=marks(name)) for name in METHODS],
)
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config, overrides, mesh = METHODS[request.param]
    corpus = runs.write_corpus(folder / "corpus.txt")
    if request.param in TRANSLATORS:
        translators.translate_corpus(corpus)
    overrides = [key.replace("FOLDER", str(folder)) for key in overrides.split()]
    overrides += [f"data.train={corpus}", f"train.steps={STEPS}"]
    overrides += ["log.every_steps=5", "checkpoint.every_steps=40"]
    model = runs.train(config, folder / "run", *overrides)
    return config, overrides, mesh.split(), folder / "run", model


def test_learns(unbroken):
    losses = [loss for _, loss in runs.losses_of(unbroken[3])]
    assert len(losses) == STEPS // 5
    assert losses[-1] < 0.85 * losses[0]


def test_resumes_exactly(unbroken, tmp_path):
    config, overrides, _, workdir, _ = unbroken
    # Another cadence cuts the steps into other calls, and stops between two log lines.
    with runs.signal_after(46), pytest.raises(jaxpt.Interrupted):
        runs.train(config, tmp_path, *overrides, "checkpoint.every_steps=47")
    assert 46 <= runs.saved_steps(tmp_path)[-1] < STEPS
    runs.train(config, tmp_path, *overrides)
    runs.assert_same_run(tmp_path, workdir)


@pytest.mark.full
def test_eight_devices_give_the_same_losses(unbroken, tmp_path):
    config, overrides, mesh, workdir, model = unbroken
    arguments = runs.command("train", config, "--workdir", tmp_path, *overrides, *mesh)
    runs.on_eight_devices([*arguments, "log.preview=[]"])
    np.testing.assert_allclose(runs.losses_of(tmp_path), runs.losses_of(workdir), atol=1e-3)
    opened_on_one = jaxpt.load(tmp_path, trust_code=True).weights()
    for name, array in model.weights().items():
        assert np.abs(opened_on_one[name] - array).mean() < 0.01, name


def test_opens_elsewhere_without_its_data(unbroken, tmp_path, monkeypatch):
    workdir, model = unbroken[3:]
    shutil.copytree(workdir, tmp_path / "copy")
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "empty"))
    hidden = (workdir.parent / "corpus.txt").rename(tmp_path / "hidden")
    try:
        opened = jaxpt.load(tmp_path / "copy", trust_code=True)
    finally:
        hidden.rename(workdir.parent / "corpus.txt")
    assert type(opened) is type(model)
    assert model.weights()
    for name, array in model.weights().items():
        np.testing.assert_array_equal(opened.weights()[name], array)
