import concurrent.futures
import pathlib
import re
import shutil
import tracemalloc

import pytest

from jaxpt.data import word_store as module
from jaxpt.data.corpus import Corpus
from jaxpt.data.word_store import word_store
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import cache_dir

pytestmark = pytest.mark.usefixtures("tiny_shards")

TEXTS = [" ".join(f"w{i}" for i in range(start, start + 30)) for start in (0, 20)]
WORDS = " ".join(TEXTS).split()


def words_of(corpus):
    store = word_store(corpus, WordSplitter())
    return [store.words[i] for i in store.tokens]


@pytest.fixture
def shards(monkeypatch):
    """The text of each shard that is tokenised. `on_shard` is called before each."""

    class Seen(list):
        def on_shard(self, text):
            pass

    seen, split = Seen(), module._split

    def watched(splitter, chunks):
        seen.append("".join(chunk.text for chunk in chunks))
        seen.on_shard(seen[-1])
        return split(splitter, chunks)

    monkeypatch.setattr(module, "_split", watched)
    return seen


def interrupt(corpus, shards):
    def fail(text):
        if "w42" in text:
            raise KeyboardInterrupt

    shards.on_shard = fail
    with pytest.raises(KeyboardInterrupt):
        words_of(corpus)
    del shards.on_shard
    shards.clear()
    return next(cache_dir().glob("*.partial"))


def test_an_interrupted_store_goes_on_from_its_last_shard(corpus_of, shards):
    corpus = corpus_of(*TEXTS)
    draft = interrupt(corpus, shards)
    with open(draft / "tokens.int32", "ab") as file:
        file.write(b"half a shard")
    assert words_of(corpus) == WORDS
    assert "w38" not in "".join(shards)


@pytest.mark.parametrize("name", ["tokens.int32", "words.txt", ".journal.json"])
def test_a_damaged_draft_starts_again(corpus_of, shards, name):
    corpus = corpus_of(*TEXTS)
    with open(interrupt(corpus, shards) / name, "r+b") as file:
        file.write(b"?")
    assert words_of(corpus) == WORDS


def test_a_garbled_place_in_the_journal_skips_no_text(corpus_of, shards):
    corpus = corpus_of(*TEXTS)
    journal = interrupt(corpus, shards) / ".journal.json"
    journal.write_text(re.sub(r'("place": \[\s*)\d', r"\g<1>9", journal.read_text()))
    assert words_of(corpus) == WORDS


def test_a_store_serves_other_hosts_and_other_places(corpus_of, shards, tmp_path, monkeypatch):
    folder = word_store(corpus_of(*TEXTS), WordSplitter()).folder
    shutil.copytree(folder, tmp_path / folder.name)
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path))
    shards.clear()
    assert words_of(corpus_of(*TEXTS)) == WORDS
    assert not shards


@pytest.mark.parametrize("name", ["tokens.int32", "counts.int64", "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "deleted"])
def test_a_damaged_store_is_made_again(corpus_of, capsys, name, damage):
    corpus = corpus_of(*TEXTS)
    path = word_store(corpus, WordSplitter()).folder / name
    sound = path.read_bytes()
    path.unlink()
    if damage == "flipped":
        path.write_bytes(bytes([sound[0] ^ 1]) + sound[1:])
    assert words_of(corpus) == WORDS
    assert path.read_bytes() == sound
    assert "damaged" in capsys.readouterr().err


def test_of_several_makers_only_one_does_the_work(corpus_of, shards):
    corpus = corpus_of(*TEXTS)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(words_of, [corpus] * 3)) == [WORDS] * 3
    assert len("".join(shards)) == len("".join(TEXTS))


def test_text_that_changes_while_it_is_read_leaves_no_store(corpus_of, shards):
    corpus = corpus_of(*TEXTS)
    second = pathlib.Path(corpus.parts[1].path)
    shards.on_shard = lambda text: "w0" in text and second.write_text("other")
    with pytest.raises(UserError, match="changed while it was read"):
        words_of(corpus)
    del shards.on_shard
    assert words_of(corpus_of(*TEXTS)) == WORDS


def test_a_cache_that_cannot_be_written(corpus_of, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(UserError, match="JAXPT_CACHE_DIR"):
        words_of(corpus_of("a"))


def test_one_long_line_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpt.data.corpus._CHUNK_CHARACTERS", 1 << 14)
    monkeypatch.setattr("jaxpt.data.store._SHARD_CHARACTERS", 1 << 17)
    (tmp_path / "line.txt").write_text(f"{'a' * 99} " * 200_000)
    corpus = Corpus(tmp_path / "line.txt")
    tracemalloc.start()
    try:
        assert len(word_store(corpus, WordSplitter("whitespace"))) == 200_000
        assert tracemalloc.get_traced_memory()[1] < 10e6  # half of the file
    finally:
        tracemalloc.stop()
