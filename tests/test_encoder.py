"""What every encoder promises, and what each kind's states must be."""

import functools
import pkgutil

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.encoder import pad
from jaxpt.methods import FEATURIZERS
from jaxpt.methods.stack import stacked
from jaxpt.sharding import AbstractModel
from jaxpt.text.words import WordSplitter
from tests import encoders

pytestmark = pytest.mark.xdist_group("encoders")

SENTENCE = ["mr", "Ada", "saw", "zed"]
LONG = list(np.resize([*encoders.WORDS, "quux"], 45))
close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4)


@functools.cache
def encoder(name):
    if name == "stack":
        return stacked([encoder("fasttext"), encoder("gpt"), encoder("bert")])
    return getattr(encoders, name)()


@pytest.fixture(params=["vectors", "fasttext", "gpt", "bert", "stack"])
def model(request):
    return encoder(request.param)


def test_words_of_any_kind_and_number_get_states_whatever_shares_their_batch(model):
    odd = ["", " ", "red wine", "札幌", "\u200b", "x" * 40]
    sentences = [SENTENCE, [], odd, LONG]
    featurizer, embedded = model.featurizer(), model.embed(sentences)
    for words, states in zip(sentences, embedded, strict=True):
        assert states.shape == (featurizer.layer_count, len(words), featurizer.dim)
        assert np.isfinite(states).all()
    close(model.embed([" ".join(SENTENCE)])[0], embedded[0])


def test_a_stored_featurizer_packs_as_the_original_does(model):
    original = model.featurizer()
    assets = original.to_assets()
    stored = pkgutil.resolve_name(FEATURIZERS[original.name]).from_assets(assets)
    one, other = (f.pack(*f.tokenize(["Who saw zed?", SENTENCE])) for f in (original, stored))
    assert (one.length, one.starts) == (other.length, other.starts)
    np.testing.assert_equal(dict(one.arrays), dict(other.arrays))
    assert not any("/" in name for name in assets)


def test_offsets_spell_the_words(model):
    for text in ("Ada  saw zed.", SENTENCE):
        running = text if isinstance(text, str) else " ".join(text)
        [units] = model.featurizer().tokenize([text])
        spans = [units.spans[units.words == word] for word in np.unique(units.words)]
        spelt = [running[span.min() : span.max()].strip() for span in spans]
        assert list(filter(None, spelt)) == running.replace(".", " .").split()


@pytest.mark.parametrize("sentences", ["one string", [["a", 1]], [None]])
def test_what_is_not_a_list_of_texts_is_refused(sentences):
    with pytest.raises(jaxpt.UserError, match="string"):
        encoder("vectors").embed(sentences)


def test_a_static_word_is_its_vector_or_the_mean_of_its_pieces_or_zero():
    model = encoder("vectors")
    [[states]] = model.embed([["bo", "Ada", "cy-di", "zed"]])
    close(states, [model["bo"], model["ada"], model[["cy", "di"]].mean(0), np.zeros(16)])
    close(model.pool(["Ada saw bo."])[0], model[["ada", "saw", "bo", "."]].mean(0))


@pytest.mark.parametrize("splitter", [None, WordSplitter(lowercase=True)])
def test_fasttext_composes_unseen_words_as_its_lookup_does(splitter):
    model = encoders.fasttext(splitter) if splitter else encoder("fasttext")
    close(model.embed([[*SENTENCE, "Паровоз"]])[0][0], model[[*SENTENCE, "Паровоз"]])


def test_a_runs_splitter_applies_to_downstream_text():
    splitter = WordSplitter("whitespace", lowercase=False)
    [units] = encoders.vectors(splitter).featurizer().tokenize(["ada. bo"])
    assert units.spans.tolist() == [[0, 4], [5, 7]]


def test_a_pair_of_static_texts_is_two_passes():
    model = encoder("vectors")
    featurizer = model.featurizer()
    abstract_model = AbstractModel(lambda rngs: featurizer.build(rngs, "float32"))
    batch = pad([featurizer.pack(*featurizer.tokenize(["ada bo", "cy"]))], (2, 4))
    network = abstract_model.merge(model.encoder_weights())
    pooled = jax.jit(lambda n, b: featurizer.apply(n, b, None).pooled)(network, batch)
    u, v = model[["ada", "bo"]].mean(0), model["cy"]
    close(pooled, [np.concatenate([u, v, abs(u - v), u * v]), np.zeros(64)])


def test_a_text_beyond_one_window_is_pooled_whole():
    model = encoder("vectors")
    close(model.pool(["ada " * 2500 + "bo " * 500])[0], (5 * model["ada"] + model["bo"]) / 6)


def test_gpt_reads_a_sentence_as_a_new_document_and_a_word_at_its_last_token():
    model = encoder("gpt")
    encode = model.tokenizer.encode
    ids = [model.tokenizer.end_of_text, *encode(" ".join(SENTENCE))]
    ends = [len(encode(" ".join(SENTENCE[:count]))) for count in range(1, 5)]
    states = jax.jit(lambda network, ids: network(ids))(model.module, np.int32([ids]))
    [embedded] = model.embed([SENTENCE])
    close(embedded[-1], np.asarray(states)[0, ends])
    weights = jax.device_get(model.weights())
    close(embedded[0], weights["tokens.embedding"][np.take(ids, ends)] + weights["positions"][ends])


def test_a_long_sentence_opens_as_its_first_window_alone_does():
    model, words = encoder("bert"), list(np.resize(encoders.WORDS, 45))
    whole, first, second = model.embed([words, words[:14], words[7:21]])
    close(whole[:, :10], first[:, :10])
    close(whole[:, 10:17], second[:, 3:10])


def test_a_stack_starts_as_the_even_mixes_of_its_members_side_by_side():
    members = [encoder(name).embed([SENTENCE])[0] for name in ("fasttext", "gpt", "bert")]
    normalised = [
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) for x in members
    ]
    [[states]] = encoder("stack").embed([SENTENCE])
    close(states, np.concatenate([x.mean(0) for x in normalised], -1))


def test_the_second_text_of_a_stacks_pair_reads_each_members_second_text():
    featurizer = encoder("stack").featurizer()
    packed = featurizer.pack(*featurizer.tokenize(["zed", "bo"]))
    in_vectors, _, in_bert = packed.arrays["sources"][packed.starts[1]]
    assert packed.arrays["0.rows"][in_vectors] == encoders.WORDS.index("bo") + 1
    assert packed.arrays["2.ids"][in_bert] == encoder("bert").tokenizer.encode("bo")[0]
    assert max(len(packed.arrays[name]) for name in ("1.ids", "2.ids")) <= packed.length
