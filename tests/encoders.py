"""Tiny encoders with random weights, and tiny labelled files, made without compiling anything."""

import json
import string

import jax
import numpy as np

from jaxpt.methods.embeddings import SubwordVectors, WordEmbeddings
from jaxpt.sharding import AbstractModel
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.wordpiece import WordPiece
from jaxpt.text.words import NgramHasher
from tests.berts import bert_method
from tests.gpts import random_gpt

NAMES = ["ada", "bo", "cy", "di", "ed", "flo"]
WORDS = [*NAMES, "the", "mr", "in", "saw", "who", "where", "went", "and", "then", "."]
CONTEXT = 16


def _table(rows, dim=16):
    return np.random.default_rng(rows).normal(size=(rows, dim)).astype(np.float32)


def _random(build):
    abstract_model, random = AbstractModel(build), np.random.default_rng(0)
    shapes = {name: value.shape for name, value in abstract_model.abstract().items()}
    weights = {name: np.float32(random.normal(0, 0.5, shape)) for name, shape in shapes.items()}
    return abstract_model.merge(jax.device_put(weights))


def vectors(splitter=None):
    return WordEmbeddings(WORDS, _table(len(WORDS)), splitter=splitter)


def fasttext(splitter=None):
    hasher = NgramHasher(3, 6, 50)
    return SubwordVectors(WORDS, _table(len(WORDS)), _table(50), hasher, splitter=splitter)


def gpt():
    tokenizer = ByteBpe.train([" ".join(WORDS)] * 3, 300)
    return random_gpt(tokenizer, mlp_dim=8, context=CONTEXT)


def bert():
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters]
    tokenizer = WordPiece.from_pieces(pieces, lowercase=True)
    sizes = {"layers": 1, "dim": 8, "mlp_dim": 8, "context": CONTEXT}
    method = bert_method(tokenizer=tokenizer, words=False, next_sentence=False, **sizes)
    return method.as_model(_random(method.build))


def write_vectors(path):
    rows = zip(WORDS, vectors().vectors, strict=True)
    path.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in rows))
    return path


def story(random, clauses):
    """(word, tag) pairs. Only the word before a name tells a person from a place."""
    tagged = []
    for _ in range(clauses):
        cue, kind = [("mr", "PER"), ("in", "LOC")][random.integers(2)]
        first, *others = random.choice(NAMES, random.integers(1, 3))
        tagged += [(cue, "O"), (first, f"B-{kind}"), *((name, f"I-{kind}") for name in others)]
        tagged.append((random.choice(["saw", "went", "and"]), "O"))
    return [(str(word), tag) for word, tag in tagged]


def write_tagged(path, sentences):
    path.write_text("\n".join("".join(f"{w} {t}\n" for w, t in words) for words in sentences))
    return path


def write_questions(path, paragraphs, seed=0, filler=3):
    """Each passage has a person and a place, and is asked for both."""
    random, written = np.random.default_rng(seed), []
    for number in range(paragraphs):
        person, place = random.choice(NAMES, 2, replace=False)
        clauses = [f"mr {person} went", f"in {place} then", *["and"] * filler]
        context = " ".join(random.permutation(clauses))
        qas = [
            {
                "id": f"{word}{number}",
                "question": f"{word} went",
                "answers": [{"text": name, "answer_start": context.index(f" {name} ") + 1}],
            }
            for word, name in (("who", person), ("where", place))
        ]
        written.append({"context": context, "qas": qas})
    path.write_text(json.dumps({"version": "1.1", "data": [{"title": "", "paragraphs": written}]}))
    return path
