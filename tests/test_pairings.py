"""Every method trains briefly, and goes through every task and command that it should allow."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxpt
from tests import encoders, runs
from tests.tasks.building import stacked

pytestmark = pytest.mark.full

WORDS = "model.dim=8 train.batch_size=256"
TRANSFORMER = (
    "model.dim=8 model.layers=1 model.heads=2 model.context=16 train.batch_size=4 "
    "tokenizer.vocab_size=280"
)
TRANSLATOR = (
    "model.dim=8 model.layers=1 train.batch_size=4 tokenizer.kind=words data.buckets=1 "
    "data.train={folder}/pairs data.source=en data.target=xx data.valid_share=0"
)
PRETRAINING = {
    "word2vec": WORDS,
    "glove": WORDS,
    "fasttext": WORDS,
    "cove": TRANSLATOR + " init={folder}/vectors.txt",
    "elmo": "model.dim=4 model.cells=8 model.layers=1 model.filters=[[1,4],[2,4]] "
    "train.batch_size=4 data.length=8",
    "flair": "model.dim=8 model.embedding_dim=4 train.batch_size=4 data.length=8",
    "transformer": f"{TRANSLATOR} model.heads=2",
    "gpt": TRANSFORMER,
    "gpt2": TRANSFORMER,
    "gpt3": f"{TRANSFORMER} model.layers=2 model.window=4",
    "modern": f"{TRANSFORMER} model.kv_heads=1 model.value_embeddings=true",
    "masked": f"{TRANSFORMER} objective.kind=masked",
    "hybrid": f"{TRANSFORMER} objective.kind=hybrid",
    "bert": f"{TRANSFORMER} data.length=16",
    "outside": "model.dim=2 train.batch_size=4",
}
PRESETS = {"masked": "modern:tiny", "hybrid": "modern:tiny"}
PRESETS |= {"outside": runs.ROOT / "examples" / "next_byte.py"}
ENCODERS = {name: [name] for name in PRETRAINING} | {"stack": ["fasttext", "gpt2"]}
# Both halves take about as long, and each reuses its own pre-training runs and programs.
HALVES = {"word2vec": 0, "glove": 0, "bert": 0, "fasttext": 1, "gpt2": 1, "stack": 1}
HALVES |= {"gpt": 0, "cove": 0, "elmo": 0, "gpt3": 1, "flair": 1, "transformer": 1, "outside": 0}
HALVES |= {"modern": 1, "masked": 0, "hybrid": 1}
# To save time, only some encoders try each task both frozen and fine-tuned.
FROZEN = {"classify": True, "tag": True, "span": True, "multiple_choice": False}
BOTH_WAYS = ("word2vec", "fasttext", "gpt2", "bert", "stack", "outside")
OTHER_HEADS = {
    ("cove", "multiple_choice"): "biattentive",
    ("elmo", "classify"): "biattentive",
    ("glove", "tag"): "deep",
}
PAIRINGS = [
    pytest.param(
        encoder,
        task,
        frozen,
        id=f"{encoder}-{task}-{'frozen' if frozen else 'tuned'}",
        marks=pytest.mark.xdist_group(f"pairings{HALVES[encoder]}"),
    )
    for encoder in ENCODERS
    for task in FROZEN
    for frozen in ((True, False) if encoder in BOTH_WAYS else (FROZEN[task],))
]
VECTORS, GPTS = ("word2vec", "glove", "fasttext"), ("gpt", "gpt2", "gpt3", "modern", "hybrid")
TRANSLATORS, SCORERS = ("cove", "transformer"), (*GPTS, "elmo", "flair")
# Who can do each command. Every other model is refused, with a message.
COMMANDS = {
    "embed MODEL lines.txt --out words.npz": tuple(PRETRAINING),
    "neighbors MODEL ada": VECTORS,
    "eval MODEL analogy --data analogies.txt": VECTORS,
    "eval MODEL similarity --data pairs.txt": VECTORS,
    "export MODEL --format word2vec --out vectors.txt": VECTORS,
    "export MODEL --format word2vec-binary --out vectors.bin": VECTORS,
    "export MODEL --format glove --out glove.txt": VECTORS,
    "export MODEL --format fasttext --out model.bin": VECTORS,
    "export MODEL --format elmo --out elmo": ("elmo",),
    "export MODEL --format hf --out hf": ("bert", "gpt", "gpt2"),
    "eval MODEL perplexity --data lines.txt": SCORERS,
    "eval MODEL multiple_choice --data choices.jsonl": SCORERS,
    "generate MODEL mr --max-new-tokens 2": (*GPTS, "flair"),
    "eval MODEL translate --data lines": TRANSLATORS,
    "predict MODEL lines.txt": ("bert", "masked", "hybrid", *TRANSLATORS),
    "attention MODEL mr --out attention.svg": (*GPTS, "bert", *TRANSLATORS),
}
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
    for language in ("en", "xx"):
        (folder / f"pairs.{language}").write_text("\n".join(lines))
    encoders.write_vectors(folder / "vectors.txt")

    @functools.cache
    def run(name):
        own = [key.format(folder=folder) for key in PRETRAINING[name].split()]
        keys = f"data.train={folder / 'corpus.txt'}", *own, *BRIEFLY
        config = PRESETS.get(name, f"{name}:tiny")
        return folder / name, runs.train(config, folder / name, *keys)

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


@pytest.mark.parametrize(("encoder", "task", "frozen"), PAIRINGS)
def test_pairing(pretrained, tmp_path, encoder, task, frozen):
    folders, members = zip(*map(pretrained, ENCODERS[encoder]), strict=True)
    data = write_data(task, tmp_path / ("data.txt" if task == "tag" else "data.jsonl"))
    keys = [f"init=[{','.join(map(str, folders))}]", f"data.train={data}", *BRIEFLY]
    keys += [f"encoder.frozen={frozen}", "encoder.max_length=16", "head.dim=8"]
    if head := OTHER_HEADS.get((encoder, task)):
        keys.append(f"head.kind={head}")
    config = jaxpt.load_config(task, [*keys, "data.valid_share=0", "train.batch_size=4"])
    jaxpt.train(config, tmp_path / "run", trust_code=encoder == "outside")
    assert np.isfinite([loss for _, loss in runs.losses_of(tmp_path / "run")]).all()

    model = jaxpt.load(tmp_path / "run", trust_code=encoder == "outside")
    before, after = stacked(members).encoder_weights(), model.encoder_weights()
    pretrained_names = [name for name in before if not name.startswith("mix.")]
    assert all(np.array_equal(before[name], after[name]) for name in pretrained_names) == frozen
    if encoder == "stack":  # its mix of layers learns either way
        assert np.any(after["mix.1.logits"])
    assert ["prediction" in record for record in model.predict_file(data)] == [True] * EXAMPLES


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=pytest.mark.xdist_group(f"pairings{HALVES[m]}")) for m in PRETRAINING],
)
def test_commands(pretrained, cli, tmp_path, monkeypatch, method):
    run, _ = pretrained(method)
    monkeypatch.chdir(tmp_path)
    for name in ("lines.txt", "lines.en", "lines.xx"):
        (tmp_path / name).write_text("mr ada went in [MASK]\n")
    (tmp_path / "analogies.txt").write_text(": names\nada bo cy di\n")
    (tmp_path / "pairs.txt").write_text("ada\tbo\t9\nada\twent\t1\ncy\tmr\t3\n")
    write_data("multiple_choice", tmp_path / "choices.jsonl")

    found = {c: cli(*c.replace("MODEL", str(run)).split(), "--trust-code") for c in COMMANDS}
    expected = {command: 0 if method in able else 2 for command, able in COMMANDS.items()}
    assert {c: one for c, one in found.items() if one[0] != expected[c]} == {}
    for command, (status, output, error) in found.items():
        out = command.partition(" --out ")[2]
        assert "jaxpt: " in error if status else (tmp_path / out).exists() if out else output
    assert cli("report", run)[0] == 0
