"""What the benchmark trains: each method's preset, its sizes, and generated text.

Every size is set here, so that results stay comparable when a preset changes. This module does not
import JAX, so that a mistyped name is refused at once.
"""

import dataclasses
import math
import pathlib
import string
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxpt.utils.errors import require_choice

Settings = dict[str, Any]  # config overrides by dotted key


def _keys(section: str, **values: Any) -> Settings:
    return {f"{section}.{key}": value for key, value in values.items()}


def _vectors(dim: int, batch: int) -> Settings:
    return {"model.dim": dim, "train.batch_size": batch, "data.min_count": 1}


def _transformer(layers: int, dim: int, heads: int, vocabulary: int, batch: int) -> Settings:
    model = _keys("model", layers=layers, dim=dim, heads=heads, mlp_dim=4 * dim)
    return model | {"tokenizer.vocab_size": vocabulary, "train.batch_size": batch}


def _context(length: int) -> Settings:
    return {"model.context": length, "data.length": length}


def _cove(dim: int, vocabulary: int, batch: int) -> Settings:
    model = _keys("model", dim=dim, layers=2)
    return model | {"tokenizer.vocab_size": vocabulary, "train.batch_size": batch}


def _elmo(dim: int, cells: int, channels: Sequence[int], words: int, batch: int) -> Settings:
    model = _keys("model", layers=2, dim=dim, cells=cells, filters=tuple(enumerate(channels, 1)))
    data = _keys("data", max_words=words, min_count=1, length=20)
    return model | data | {"train.batch_size": batch, "objective.negatives": max(words // 8, 512)}


def _flair(dim: int, length: int, batch: int) -> Settings:
    model = _keys("model", layers=1, dim=dim, embedding_dim=32)
    return model | {"data.length": length, "train.batch_size": batch}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A method at the size that is checked, and at those that are timed, batch per device."""

    preset: str
    learning_rate: float
    common: Settings
    checked: Settings
    cpu: Settings | None = None
    accelerator: Settings | None = None
    is_embedding: bool = False  # it keeps its own optimizer, and needs more text
    needs_vectors: bool = False  # as its `init`
    rounded_tolerance: float = 0.1  # of a gradient's relative error, where products are rounded


_WORD2VEC = {"data.subsample": 1e-4, "model.window": 5, "model.negatives": 5}
_SMALL_VECTORS = _vectors(32, 256) | {"data.subsample": 0.0}
_VECTOR_SIZES = _SMALL_VECTORS, _vectors(100, 512), _vectors(100, 8192)
_PAIRS = {"tokenizer.kind": "words"} | _keys("data", source="aa", target="bb", buckets=1)
# 500 tokens leave spare rows in the table. cuDNN and splash attention take heads of 64, and 384
# positions are three of splash's blocks.
_SMALL_GPT = _transformer(2, 128, 2, 500, batch=2) | _context(384)
_MUON = _keys("optimizer", name="muon", clip_norm=None)

WORKLOADS = {
    "skipgram": Workload(
        "word2vec:skipgram",
        0.025,
        _WORD2VEC | {"model.shared_negatives": 16},
        *_VECTOR_SIZES,
        is_embedding=True,
    ),
    "cbow": Workload(
        "word2vec:cbow",
        0.05,
        _WORD2VEC | {"model.shared_negatives": 32},
        *_VECTOR_SIZES,
        is_embedding=True,
    ),
    "hierarchical-softmax": Workload(
        "word2vec:skipgram",
        0.025,
        _WORD2VEC | _keys("model", objective="hierarchical_softmax", nodes_per_word=10),
        _SMALL_VECTORS | {"model.nodes_per_word": 20},  # room for whole paths, so none is sampled
        *_VECTOR_SIZES[1:],
        is_embedding=True,
    ),
    "glove": Workload(
        "glove",
        0.35,
        _keys("model", window=10, x_max=10.0, alpha=0.75),
        _vectors(30, 2048),  # with the bias and the constant 1, a row then has no padding
        _vectors(100, 4096),
        _vectors(100, 65_536),
        is_embedding=True,
    ),
    "fasttext": Workload(
        "fasttext:skipgram",
        0.05,
        _WORD2VEC | _keys("model", shared_negatives=16, buckets=200_000),
        *_VECTOR_SIZES,
        is_embedding=True,
    ),
    "cove": Workload(
        "cove:tiny",
        4e-3,
        _PAIRS | {"model.dropout": 0.2, "data.max_length": 32, "train.label_smoothing": 0.1},
        _cove(32, 500, batch=8),
        _cove(128, 4096, batch=32),
        _cove(300, 32_000, batch=256),
        needs_vectors=True,
    ),
    "flair": Workload(
        "flair:tiny",
        2e-3,
        {"model.dropout": 0.0, "train.reset_share": 0.0},
        _flair(512, 16, batch=8),  # from this width, a CPU transposes the recurrent product
        _flair(512, 64, batch=32),
        _flair(2048, 250, batch=128),
    ),
    "elmo": Workload(
        "elmo:tiny",
        1e-2,
        _keys("model", dropout=0.0, highways=2, max_characters=50, activation="relu")
        | _keys("model", cell_clip=3.0, projection_clip=3.0),
        # The negatives cover the vocabulary, so the sampled softmax is exact. The clips are met.
        _elmo(32, 64, (8, 16, 32), 500, batch=8) | _keys("model", cell_clip=1, projection_clip=1),
        _elmo(128, 256, (16, 32, 80, 128, 128), 8000, batch=32),
        _elmo(512, 4096, (32, 32, 64, 128, 256, 512, 1024), 50_000, batch=128),
        rounded_tolerance=0.3,  # rounding changes which window a filter pools, and what is clipped
    ),
    "transformer": Workload(
        "transformer:base",
        1e-3,
        _PAIRS | {"model.dropout": 0.1, "data.max_length": 32, "train.label_smoothing": 0.1},
        _transformer(2, 128, 2, 500, batch=4) | {"data.max_length": 128},
        _transformer(2, 192, 4, 4096, batch=32),
        _transformer(6, 512, 8, 32_000, batch=256),
    ),
    "bert": Workload(
        "bert:base",
        1e-3,
        _keys("model", dropout=0.1, attention_dropout=0.1) | {"data.final_share": 0.0},
        _transformer(2, 128, 2, 500, batch=8) | _context(128) | {"data.short_share": 0.5},
        _transformer(4, 256, 4, 2048, batch=8) | _context(128),
        _transformer(12, 768, 12, 30_522, batch=64) | _context(128),
    ),
    "gpt": Workload("gpt:paper", 1e-3, {"model.attention_dropout": 0.1}, _SMALL_GPT),
    "gpt2": Workload(
        "gpt2:124m",
        1e-3,
        _keys("model", dropout=0.0, attention_dropout=0.0),
        _SMALL_GPT,
        _transformer(2, 128, 4, 1024, batch=16) | _context(128),
        _transformer(12, 768, 12, 50_257, batch=16) | _context(1024),
    ),
    # So narrow a band that one position too many shows in bfloat16.
    "gpt3": Workload("gpt3:125m", 1e-3, {"model.window": 4, "train.ramp_steps": 0}, _SMALL_GPT),
    "modern": Workload(
        "modern:124m",
        1e-3,
        # One learning rate for all weights, so that a step shows their gradients.
        {f"optimizer.{part}learning_rate": 1e-3 for part in ("", "embedding_", "head_", "gain_")},
        _SMALL_GPT
        | _keys("model", kv_heads=1, window=4, full_every=2, value_embeddings=True, soft_cap=2.0),
        _transformer(2, 128, 4, 1024, batch=16) | _context(128) | _MUON,
        _transformer(12, 768, 6, 50_257, batch=16) | _context(1024) | _MUON,
    ),
}

NAMES = (
    *("kernels/attention", "kernels/cross-entropy"),
    *(f"{check}/{method}" for method in WORKLOADS for check in ("gradients", "learning")),
    *(f"bfloat16/{method}" for method in ("flair", "gpt")),
    *(f"resuming/{method}" for method in ("skipgram", "flair", "gpt")),
    *(f"sharding/{method}" for method in ("skipgram", "elmo", "gpt2", "modern")),
    *(f"attention-dropout/{method}" for method in ("bert", "gpt")),
    *(f"speeds/{method}" for method, workload in WORKLOADS.items() if workload.cpu),
)


def select(only: Sequence[str]) -> list[str]:
    """The names that match any of `only`: by a whole name, by either half, or as `checks`."""

    def aliases(name: str) -> set[str]:
        return {name, *name.split("/"), "speeds" if name.startswith("speeds/") else "checks"}

    known = sorted(set().union(*map(aliases, NAMES)))
    for word in only:
        require_choice("--only", word, [name for name in known if ("/" in name) == ("/" in word)])
    return [name for name in NAMES if not only or aliases(name) & set(only)]


# Distinct words to draw from; words in the text; and the same for the far faster word embeddings.
_TEXT_SIZES = {
    "checked": (1000, 20_000, 20_000),
    "cpu": (20_000, 2**17, 2**20),
    "accelerator": (60_000, 2**21, 2**22),
}
_ADAM = _keys("optimizer", name="adamw", bias_correction=True, clip_norm=1.0)
_WORDS_PER_LINE, _LINES_PER_DOCUMENT = 16, 50


def settings_for(method: str, size: str, folder: pathlib.Path, devices: int) -> Settings:
    """The overrides for a method at a size. The data that they name is written to `folder`."""
    workload = WORKLOADS[method]
    settings = workload.common | getattr(workload, size) | {"train.steps": 1000}
    batch = settings["train.batch_size"]
    settings["train.batch_size"] = (
        math.lcm(batch, devices) if size == "checked" else batch * devices
    )

    settings = settings if workload.is_embedding else _ADAM | settings

    random, (distinct, *counts) = np.random.default_rng(0), _TEXT_SIZES[size]
    count = counts[workload.is_embedding]
    lexicon = _lexicon(distinct, random)
    # Zipf's law, and every second word follows from the one before, so there is something to learn.
    ids = (distinct ** random.random(count)).astype(int) - 1
    ids[1::2] = ids[::2] ^ 1

    prefix = folder / f"{method}-{size}"
    if width := settings.get("data.max_length"):
        rows = ids[: count - count % width].reshape(-1, width)
        lengths = np.resize(np.arange(width - 1, width // 2, -1), len(rows))
        for language, side in (("aa", rows), ("bb", rows ^ 1)):
            sentences = (lexicon[row[:length]] for row, length in zip(side, lengths, strict=True))
            _write(prefix.with_suffix(f".{language}"), sentences)
        if workload.needs_vectors:
            numbers = np.array([f"{number / 100}" for number in range(-70, 71)], object)
            vectors = random.choice(numbers, (distinct, settings["model.dim"]))
            settings["init"] = _write(prefix.with_suffix(".vec"), np.c_[lexicon, vectors])
        return settings | {"data.train": prefix}

    lines = lexicon[ids].reshape(-1, _WORDS_PER_LINE).tolist()
    for end in range(_LINES_PER_DOCUMENT, len(lines), _LINES_PER_DOCUMENT):
        lines[end] = []
    return settings | {"data.train": _write(prefix.with_suffix(".txt"), lines)}


def _lexicon(count: int, random: np.random.Generator) -> np.ndarray:
    """Distinct random words. A few are long, as the character CNN treats those differently."""
    letters, words = np.array(list(string.ascii_lowercase)), dict[str, None]()
    while len(words) < count:
        length = {50: 16, 99: 30}.get(len(words) % 100, random.integers(2, 9))
        words["".join(letters[random.integers(len(letters), size=length)])] = None
    return np.array(list(words), object)


def _write(path: pathlib.Path, lines: Iterable[Iterable[str]]) -> pathlib.Path:
    path.write_text("".join(" ".join(words) + "\n" for words in lines))
    return path
