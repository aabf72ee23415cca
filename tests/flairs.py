"""Flair files with random weights, and what Flair would compute from them, in NumPy."""

import numpy as np
from scipy.special import expit, log_softmax

from tests.torch_files import Dictionary, write_torch_file

ITEMS = ["<unk>", *"\n !Sabcdeopté"]
CELLS = 6


def saved_model(forward=True, layers=1, nout=None):
    """What `LanguageModel.save` stores."""
    shapes = {"encoder.weight": (len(ITEMS), 3)}
    for layer in range(layers):
        shapes[f"rnn.weight_ih_l{layer}"] = 4 * CELLS, CELLS if layer else 3
        shapes[f"rnn.weight_hh_l{layer}"] = 4 * CELLS, CELLS
        shapes[f"rnn.bias_ih_l{layer}"] = shapes[f"rnn.bias_hh_l{layer}"] = (4 * CELLS,)
    if nout:
        shapes |= {"proj.weight": (nout, CELLS), "proj.bias": (nout,)}
    shapes |= {"decoder.weight": (len(ITEMS), nout or CELLS), "decoder.bias": (len(ITEMS),)}
    random, dictionary = np.random.default_rng(int(forward)), Dictionary()
    dictionary.idx2item = [item.encode() for item in ITEMS]
    return {
        "state_dict": {n: np.float32(random.normal(0, 0.8, shape)) for n, shape in shapes.items()},
        "dictionary": dictionary,
        "is_forward_lm": forward,
        "hidden_size": CELLS,
        "nlayers": layers,
        "embedding_size": 3,
        "nout": nout,
        "dropout": 0.1,
    }


def write_model(path, container="zip", **options):
    saved = saved_model(**options)
    write_torch_file(path, saved, container)
    return saved


def ids_of(text):
    return [ITEMS.index(character) if character in ITEMS else 0 for character in text]


def outputs_of(saved, text):
    tensors = saved["state_dict"]
    x = tensors["encoder.weight"][ids_of(text)].astype(np.float64)
    for layer in range(saved["nlayers"]):
        w, u, b, d = (
            tensors[f"rnn.{name}_l{layer}"]
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        h, c, outputs = np.zeros(CELLS), np.zeros(CELLS), []
        for vector in x:
            i, f, g, o = (w @ vector + b + u @ h + d).reshape(4, -1)
            c = expit(f) * c + expit(i) * np.tanh(g)
            outputs.append(h := expit(o) * np.tanh(c))
        x = np.array(outputs)
    return x @ tensors["proj.weight"].T + tensors["proj.bias"] if saved["nout"] else x


def predictions_of(saved, text):
    """The log-probabilities of the character after each."""
    tensors = saved["state_dict"]
    logits = outputs_of(saved, text) @ tensors["decoder.weight"].T + tensors["decoder.bias"]
    return log_softmax(logits, -1)


def scores_of(saved, text):
    return predictions_of(saved, text)[np.arange(len(text) - 1), ids_of(text[1:])]


def embeddings_of(saved, words):
    """For a word at [s, e) of a text of length L: forward state e + 1, backward L - s + 1."""
    text = " ".join(words)
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    if saved["is_forward_lm"]:
        return outputs_of(saved, f"\n{text} ")[ends + 1]
    starts = ends - [len(word) for word in words]
    return outputs_of(saved, f"\n{text[::-1]} ")[len(text) - starts + 1]
