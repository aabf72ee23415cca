"""Every encoder, frozen and fine-tuned, trains on every task, reopens and predicts."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.methods.stack import stacked
from tests import encoders, runs

pytestmark = pytest.mark.full

WORDS = "model.dim=8 train.batch_size=256"
TRANSFORMER = (
    "model.dim=8 model.layers=1 model.heads=2 model.context=16 train.batch_size=4 "
    "tokenizer.vocab_size=280"
)
PRETRAINING = {
    "word2vec": WORDS,
    "glove": WORDS,
    "fasttext": WORDS,
    "gpt2": TRANSFORMER,
    "bert": f"{TRANSFORMER} data.length=16",
}
ENCODERS = {name: [name] for name in PRETRAINING} | {"stack": ["fasttext", "gpt2"]}
# Both halves take about as long, and each reuses its own pre-training runs and programs.
HALVES = {"word2vec": 0, "glove": 0, "bert": 0, "fasttext": 1, "gpt2": 1, "stack": 1}
BRIEFLY = "train.steps=2", "checkpoint.every_steps=2", "log.tensorboard=false"
EXAMPLES = 4


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pretrained"), np.random.default_rng(0)
    lines = [" ".join(word for word, _ in encoders.story(random, 3)) for _ in range(200)]
    documents = ("\n".join(lines[start : start + 5]) for start in range(0, 200, 5))
    (folder / "corpus.txt").write_text("\n\n".join(documents))

    @functools.cache
    def run(name):
        keys = f"data.train={folder / 'corpus.txt'}", *PRETRAINING[name].split(), *BRIEFLY
        return folder / name, runs.train(f"{name}:tiny", folder / name, *keys)

    return run


def write_data(task, path):
    """Each file has an unseen word, and an example beyond the Transformers' 16 positions."""
    random = np.random.default_rng(1)
    stories = [[("Zed", "B-PER"), *encoders.story(random, n)] for n in (1, 1, 2, 7)]
    if task == "tag":
        return encoders.write_tagged(path, stories)
    if task == "span":
        return encoders.write_questions(path, EXAMPLES // 2, filler=12)
    texts = [" ".join(word for word, _ in story) for story in stories]
    if task == "classify":
        records = [{"text": text, "text_pair": "who went"} for text in texts]
    else:
        records = [{"context": text, "choices": ["ada", "bo went"]} for text in texts]
    path.write_text("\n".join(json.dumps({**r, "label": i % 2}) for i, r in enumerate(records)))
    return path


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "tuned"])
@pytest.mark.parametrize("task", ["classify", "tag", "span", "multiple_choice"])
@pytest.mark.parametrize(
    "encoder",
    [pytest.param(n, marks=pytest.mark.xdist_group(f"pairings{HALVES[n]}")) for n in ENCODERS],
)
def test_pairing(pretrained, tmp_path, encoder, task, frozen):
    folders, members = zip(*map(pretrained, ENCODERS[encoder]), strict=True)
    data = write_data(task, tmp_path / ("data.txt" if task == "tag" else "data.jsonl"))
    keys = [f"init=[{','.join(map(str, folders))}]", f"data.train={data}", *BRIEFLY]
    keys += [f"encoder.frozen={frozen}", "encoder.max_length=16", "head.dim=8"]
    runs.train(task, tmp_path / "run", *keys, "data.valid_share=0", "train.batch_size=4")
    assert np.isfinite([loss for _, loss in runs.losses_of(tmp_path / "run")]).all()

    model = jaxpt.load(tmp_path / "run")
    before, after = stacked(members).encoder_weights(), model.encoder_weights()
    assert all(np.array_equal(before[name], after[name]) for name in before) == frozen
    if encoder == "stack":  # its mix of layers learns either way
        assert np.any(after["mix.1.logits"])
    assert ["prediction" in record for record in model.predict_file(data)] == [True] * EXAMPLES
