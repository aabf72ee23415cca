import numpy as np
import pytest

from jaxpt.data.corpus import Corpus
from jaxpt.data.word_store import word_store
from jaxpt.methods import word2vec_kernels as tiles
from jaxpt.methods.word2vec_kernels import TileStream, keep_probabilities
from jaxpt.text.words import WordSplitter


@pytest.fixture
def stream_of(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BLOCK_WORDS", 2**14)

    def make(text, threshold=0, min_count=1, seed=0):
        (tmp_path / "text").write_text(text)
        store = word_store(Corpus(str(tmp_path / "text")), WordSplitter("whitespace", False))
        vocabulary = store.vocabulary(min_count)
        keep = keep_probabilities(vocabulary.counts, threshold)
        return TileStream(store, vocabulary, keep, (8, 24), lambda *_: (), seed), vocabulary

    return make


def epoch_of(stream, epoch):
    """The words and lines of an epoch's tiles, in the order of training."""
    blocks = [stream.batches(epoch, block, ()) for block in range(stream.blocks)]
    blocks = [np.array(block[:2]) for block in blocks]
    steps = range(epoch * stream.steps_per_epoch, (epoch + 1) * stream.steps_per_epoch)
    places = [stream.locate(step) for step in steps]
    return np.concatenate([blocks[place.block][:, place.step] for place in places], axis=1)


def test_all_of_one_long_line_is_trained_on_in_runs_of_consecutive_words(stream_of):
    stream, vocabulary = stream_of(" ".join(f"{i:05}" for i in range(50_000)))
    assert stream.blocks == 4
    words, _ = epoch_of(stream, 1)
    real = words < len(vocabulary)
    uses = np.bincount(words[real])
    assert len(uses) == 50_000
    assert uses.min() == 1
    assert uses.mean() < 1.01
    assert (np.diff(words)[real[:, 1:] & real[:, :-1]] == 1).all()
    places = map(stream.locate, range(stream.steps_per_epoch))
    assert sum(stream.corpus_words(place, 1) for place in places) == 50_000


def test_words_share_a_line_number_only_within_a_line(stream_of):
    lines = [" ".join([f"{line:03}"] * (2 + line % 9) + [f"rare{line}"]) for line in range(200)]
    stream, vocabulary = stream_of("\n".join(lines), min_count=2)
    words, numbers = epoch_of(stream, 0)
    same_word = (words[:, :, None] == words[:, None, :]) & (words < len(vocabulary))[:, :, None]
    same_line = numbers[:, :, None] == numbers[:, None, :]
    np.testing.assert_array_equal(same_line, same_word | np.eye(24, dtype=bool))


def test_subsampling_keeps_the_originals_share(stream_of):
    stream, _ = stream_of("the the the the the the of of of cat " * 10_000, threshold=0.06)
    kept = np.bincount(epoch_of(stream, 0)[0].ravel())[:3]
    shares = [0.1**0.5 + 0.1, 0.2**0.5 + 0.2, 1]
    np.testing.assert_allclose(kept / [60_000, 30_000, 10_000], shares, rtol=0.03)


def test_batches_follow_from_the_seed_and_the_epoch(stream_of):
    text = " ".join(str(i % 500) for i in range(3000))
    (one, _), (same, _), (other, _) = stream_of(text), stream_of(text), stream_of(text, seed=1)
    first, second = epoch_of(one, 0), epoch_of(one, 1)
    np.testing.assert_array_equal(epoch_of(same, 1), second)
    assert (first[0] != second[0]).mean() > 0.8
    assert (first[0] != epoch_of(other, 0)[0]).mean() > 0.8
