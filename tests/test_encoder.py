"""What every encoder promises, and what each kind's states must be."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxpt
from jaxpt.encoder import Packed, pack_truncated, pad, stored_encoder, windows, word_windows
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError
from tests import encoders
from tests.tasks.building import stacked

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
    method, embedded = model.as_encoder()[0], model.embed(sentences)
    for words, states in zip(sentences, embedded, strict=True):
        assert states.shape == (method.layer_count, len(words), method.state_dim)
        assert np.isfinite(states).all()
    close(model.embed([" ".join(SENTENCE)])[0], embedded[0])


def test_a_stored_method_packs_as_the_original_does(model):
    original = model.as_encoder()[0]
    assets = original.to_assets()
    stored = stored_encoder(assets, "float32")
    one, other = (
        f.pack_tokens(*f.tokenize_texts(["Who saw zed?", SENTENCE])) for f in (original, stored)
    )
    assert (one.length, one.starts) == (other.length, other.starts)
    np.testing.assert_equal(dict(one.arrays), dict(other.arrays))
    assert not any("/" in name for name in assets)


def test_offsets_spell_the_words(model):
    for text in ("Ada  saw zed.", SENTENCE):
        running = text if isinstance(text, str) else " ".join(text)
        [units] = model.as_encoder()[0].tokenize_texts([text])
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
    [units] = encoders.vectors(splitter).as_encoder()[0].tokenize_texts(["ada. bo"])
    assert units.spans.tolist() == [[0, 4], [5, 7]]


def test_a_pair_of_static_texts_is_two_passes():
    model = encoder("vectors")
    method, network = model.as_encoder()
    batch = pad([method.pack_tokens(*method.tokenize_texts(["ada bo", "cy"]))], (2, 4))
    pooled = jax.jit(lambda n, b: method.encoder_states(n, b, None).pooled)(network, batch)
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
    method = encoder("stack").as_encoder()[0]
    packed = method.pack_tokens(*method.tokenize_texts(["zed", "bo"]))
    in_vectors, _, in_bert = packed.arrays["sources"][packed.starts[1]]
    assert packed.arrays["0.rows"][in_vectors] == encoders.WORDS.index("bo") + 1
    assert packed.arrays["2.ids"][in_bert] == encoder("bert").tokenizer.encode("bo")[0]
    assert max(len(packed.arrays[name]) for name in ("1.ids", "2.ids")) <= packed.length


@pytest.fixture(scope="module")
def method():
    return encoders.bert().as_encoder()[0]


def test_pairs_are_cut_as_by_dropping_one_unit_at_a_time_from_the_longer(method):
    sizes = list(itertools.product(range(12), repeat=2))
    packed = pack_truncated(method, [("ada " * a, "bo " * b) for a, b in sizes], 12)
    for (first, second), (example, is_cut) in zip(sizes, packed, strict=True):
        assert is_cut == (first + second > 9)
        while first + second > 9:
            first, second = (first - 1, second) if first > second else (first, second - 1)
        assert (example.starts, example.length) == ((1, first + 2), first + second + 3)


def test_a_length_without_room_is_refused(method):
    with pytest.raises(UserError, match="at least 5"):
        list(pack_truncated(method, [("ada", "bo")], 4))


@pytest.mark.parametrize("stride", [None, 1, 3, 8, 100])
@pytest.mark.parametrize("length", [0, 1, 8, 9, 23])
def test_each_unit_is_owned_by_a_window_that_gives_it_the_most_context(method, length, stride):
    [text] = method.tokenize_texts([list(np.resize(encoders.WORDS, length))])
    parts = windows(method, text, 10, stride=stride)
    assert [unit for part in parts for unit in part.owned] == list(range(length))
    for part in parts:
        assert part.packed.length <= 10
        for unit in part.owned:
            assert part.packed.arrays["ids"][unit + part.offset] == text.values[unit]
            context = [min(unit - w.seen[0], w.seen[-1] - unit) for w in (part, *parts)]
            assert context[0] == max(context)


def test_a_long_question_leaves_half_of_the_room(method):
    question, passage, short = method.tokenize_texts(["who " * 20, "ada " * 20, "ada"])
    first = windows(method, passage, 13, after=question)[0]
    assert (first.before, len(first.seen), first.packed.length) == (5, 5, 13)
    assert [part.before for part in windows(method, short, 13, after=question)] == [9]


def test_every_word_is_owned_once_even_if_it_outgrows_a_window(method):
    words = ["ada", "x" * 30, "bo", "", "cyx", "di"]
    [text] = method.tokenize_texts([words])
    parts = word_windows(method, text, 8)
    assert [word for part in parts for word in words[part.seen][part.owned]] == words
    ids = [i for part in parts for i in part.packed.arrays["ids"][part.positions[part.owned]]]
    assert ids == [method.tokenize_texts([[word]])[0].values[0] for word in words]


def test_padding_adds_zeros_and_lets_an_array_outgrow_the_positions():
    examples = [
        Packed({"ids": np.int32([5, 6]), "parts": np.ones(4, np.int32)}, 2, (0,)),
        Packed({"ids": np.int32([7]), "parts": np.ones(0, np.int32)}, 1, (0,)),
    ]
    batch = pad(examples, (3, 3))
    assert batch["ids"].tolist() == [[5, 6, 0], [7, 0, 0], [0, 0, 0]]
    assert batch["length"].tolist() == [2, 1, 0]
    assert (batch["parts"].shape, batch["parts"].sum(1).tolist()) == ((3, 12), [4, 0, 0])
