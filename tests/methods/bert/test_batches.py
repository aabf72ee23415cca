import itertools

import numpy as np
import pytest

import jaxpt
from jaxpt.data.corpus import Corpus
from jaxpt.data.store import wordpiece_store
from jaxpt.methods.bert import Bert
from jaxpt.methods.bert_batches import _first_that_fit
from jaxpt.text.wordpiece import SPECIAL_TOKENS, WordPiece
from tests import berts

# No piece occurs twice, so an id says where in the corpus it is. Every third word has two pieces.
_RNG, _NUMBERS = np.random.default_rng(0), itertools.count()
DOCUMENTS = [
    [[next(_NUMBERS) for _ in range(_RNG.integers(2, 7))] for _ in range(_RNG.integers(3, 30))]
    for _ in range(40)
]
PLACES = [(d, s) for d, doc in enumerate(DOCUMENTS) for s, line in enumerate(doc) for _ in line]
WORDS = [[f"w{n}", f"##x{n}"] if n % 3 == 0 else [f"w{n}"] for n in range(len(PLACES))]
TOKENIZER = WordPiece.from_pieces([*SPECIAL_TOKENS, *itertools.chain(*WORDS)], lowercase=True)
DOCUMENT, SENTENCE = np.repeat(
    [(-1, -1), *PLACES], [len(SPECIAL_TOKENS), *map(len, WORDS)], axis=0
).transpose()
OPENS_SENTENCE = np.diff(SENTENCE, prepend=0) != 0
TEXT = "\n\n".join(
    "\n".join(" ".join("".join(WORDS[n]).replace("#", "") for n in line) for line in document)
    for document in DOCUMENTS
)


@pytest.fixture
def dataset(tmp_path):
    def make(*overrides, text=TEXT):
        (tmp_path / "text.txt").write_text(text)
        settings = f"data.train={tmp_path / 'text.txt'} data.length=40 data.final_length=64"
        settings += " train.batch_size=100 train.steps=100 data.final_share=0.1"
        config = jaxpt.load_config("bert:tiny-long", [*settings.split(), *overrides])
        return Bert(config, {"tokenizer.json": TOKENIZER.to_bytes()}).dataset()

    return make


def gathered(data, steps=10):
    batches = [data.batch(step, range(100)) for step in range(steps)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def restored(batch):
    ids, (rows, slots) = batch["ids"].copy(), np.nonzero(batch["scored"])
    ids[rows, batch["positions"][rows, slots]] = batch["targets"][rows, slots]
    return ids


def pairs(batch):
    rows = zip(restored(batch), batch["segments"], batch["length"], batch["follows"], strict=True)
    for ids, segments, length, follows in rows:
        if length:
            middle, end = np.flatnonzero(ids == TOKENIZER.separator)
            assert (ids[0], end) == (TOKENIZER.start, length - 1)
            assert np.flatnonzero(segments).tolist() == list(range(middle + 1, length))
            assert not ids[length:].any()
            yield ids[1:middle], ids[middle + 1 : end], follows


def test_the_store_has_the_pieces_lines_and_documents_of_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("The  café\n[SEP]\tunaffable\n \n\n[MASK] a")
    (tmp_path / "b.txt").write_text("中文\n")
    store = wordpiece_store(Corpus(tmp_path), berts.TOKENIZER)
    pieces = " ".join(berts.PIECES[i] for i in store.tokens)
    assert pieces == "the cafe [ sep ] un ##aff ##able [ mask ] a 中 文"
    assert store.line_ends.tolist() == [2, 8, 12, 14]
    assert store.document_ends.tolist() == [8, 12, 14]


def test_pairs_follow_sentences_and_documents(dataset):
    batch = gathered(dataset("data.valid_share=0", "data.short_share=0"), 30)
    assert 0.45 < batch["follows"].mean() < 0.55
    seen = set()
    for first, second, follows in pairs(batch):
        for passage in (first, second):
            assert (np.diff(passage) == 1).all()
            assert len(set(DOCUMENT[passage])) == 1
        assert OPENS_SENTENCE[first[0]]
        assert follows == (DOCUMENT[first[0]] == DOCUMENT[second[0]])
        assert not follows or second[0] == first[-1] + 1
        assert OPENS_SENTENCE[second[0]]
        seen.update(first, second)
    assert len(seen) > 0.995 * (TOKENIZER.vocab_size - len(SPECIAL_TOKENS))
    # There is little padding, and how much does not give the answer away.
    true, false = batch["length"][batch["follows"]], batch["length"][~batch["follows"]]
    assert true.mean() > 37
    assert abs(true.mean() - false.mean()) < 1


@pytest.mark.parametrize("text", [" ".join(TEXT.split()), "w1", "w1\n\nw2\n\nw3x3"])
def test_text_without_sentences_is_cut_between_words(dataset, text):
    for first, second, follows in pairs(gathered(dataset(text=text), 2)):
        assert len(first)
        assert not (follows and len(second)) or second[0] == first[-1] + 1
        if len(first) + len(second) > 2:
            assert TOKENIZER.pieces[second[0]].startswith("w")


def test_masking_is_the_papers(dataset):
    batch = gathered(dataset())
    scored, targets = batch["scored"], batch["targets"][batch["scored"]]
    assert scored.sum(1).tolist() == [max(1, round(0.15 * n)) for n in batch["length"].tolist()]
    assert not np.isin(targets, TOKENIZER.special_ids).any()
    shown = np.take_along_axis(batch["ids"], batch["positions"], 1)[scored]
    assert (shown == TOKENIZER.mask).mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == targets).mean() == pytest.approx(0.1, abs=0.015)
    assert not np.isin(shown[shown != TOKENIZER.mask], TOKENIZER.special_ids).any()
    assert TOKENIZER.mask not in restored(batch)
    assert (batch["length"] < 20).mean() == pytest.approx(0.05, abs=0.03)  # half the short tenth


@pytest.mark.parametrize("whole_words", [True, False])
def test_whole_words(dataset, whole_words):
    batch = gathered(dataset(f"objective.whole_words={whole_words}"), 2)
    split = 0
    for ids, positions, scored in zip(
        restored(batch), batch["positions"], batch["scored"], strict=True
    ):
        chosen = set(positions[scored])
        for place, piece in enumerate(TOKENIZER.pieces[i] for i in ids):
            if piece.startswith("##") and ids[place - 1] == ids[place] - 1:
                split += (place in chosen) != (place - 1 in chosen)
    assert (split == 0) == whole_words
    assert batch["scored"].sum() / batch["length"].sum() == pytest.approx(0.15, abs=0.01)


def test_a_word_that_is_too_long_is_passed_over_for_later_ones():
    sizes = np.random.default_rng(0).integers(0, 6, (200, 12))
    for row, taken in zip(sizes, _first_that_fit(sizes, np.full(200, 9)), strict=True):
        expected = []
        for size in row:
            expected.append(size if sum(expected) + size <= 9 else 0)
        assert taken.tolist() == expected


def test_ablations(dataset):
    assert gathered(dataset("objective.next_sentence=false"), 1)["follows"].all()
    batch = gathered(dataset("objective.mask_share=0", "objective.random_share=0"), 1)
    np.testing.assert_array_equal(batch["ids"], restored(batch))
    batch = gathered(dataset("model.left_to_right=true"), 1)
    np.testing.assert_array_equal(batch["targets"], batch["ids"][:, 1:])
    np.testing.assert_array_equal(batch["scored"].sum(1), batch["length"] - 1)


@pytest.mark.parametrize("key", ["seed=0", "objective.whole_words=true", "data.rng=pcg64"])
@pytest.mark.parametrize("text", [TEXT, "w1 w2\n\n" + " ".join(TEXT.split())], ids=["many", "two"])
def test_a_batch_depends_on_seed_and_step_alone(dataset, key, text):
    data, other = dataset(key, text=text), dataset(key, text=text)
    whole = data.batch(7, range(100))
    parts = [other.batch(7, range(*ends)) for ends in itertools.pairwise([0, 1, 3, 50, 100])]
    for name in whole:
        np.testing.assert_array_equal(whole[name], np.concatenate([part[name] for part in parts]))
    assert (whole["ids"] != data.batch(8, range(100))["ids"]).any()
    assert (whole["ids"] != dataset(key, "seed=1", text=text).batch(7, range(100))["ids"]).any()


def test_the_last_tenth_of_the_steps_is_long(dataset):
    data = dataset()
    assert [data.batch(step, range(20))["length"].max() for step in (89, 90)] == [40, 64]


def test_held_out_text_is_never_trained_on(dataset):
    def pieces(batches):
        return {i for batch in batches for a, b, _ in pairs(batch) for i in (*a, *b)}

    data = dataset("data.valid_share=0.2")
    held_out, trained = pieces(data.validation()), pieces([gathered(data)])
    assert not held_out & trained
    assert len(held_out) > 0.1 * TOKENIZER.vocab_size
    assert len(trained) > 0.75 * TOKENIZER.vocab_size
    assert pieces(data.validation()) == held_out
    assert not list(dataset("data.valid_share=0").validation())


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_special_token_in_the_text_is_never_predicted(dataset, whole_words):
    data = dataset(f"objective.whole_words={whole_words}")
    pairs_of = data._train.pairs

    def with_separators(*arguments):
        found = pairs_of(*arguments)
        found.tokens[:, ::3] = TOKENIZER.separator
        return found

    data._train.pairs = with_separators
    batch = data.batch(0, range(100))
    assert batch["scored"].sum() > 100
    assert TOKENIZER.separator not in batch["targets"][batch["scored"]]
