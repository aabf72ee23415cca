"""Every kind of cached folder, on disks that fail."""

import os
import subprocess
import sys

import numpy as np
import pytest

from jaxpt.data import cache
from jaxpt.data.cooccurrence import cooccurrences
from jaxpt.data.store import subword_store, trained_bpe
from jaxpt.data.word_store import learn_phrases, word_store
from jaxpt.methods.flair import character_store
from jaxpt.text.characters import Alphabet
from jaxpt.text.words import WordSplitter
from jaxpt.utils.errors import StorageError, UserError
from jaxpt.utils.files import cache_dir
from tests.disks import contents, read_only, room_for

TEXT = "".join(f"new york has w{i} and w{i + 1}\n" for i in range(30))
ALPHABET = Alphabet(["<unk>", "\n", " ", "w"])


def prepare(corpus):
    words = word_store(corpus, learn_phrases(corpus, WordSplitter(), [1], 2))
    cooccurrences(words, words.vocabulary(1), 2)
    subword_store(corpus, trained_bpe(corpus, 260))
    character_store(corpus, ALPHABET)


def stored():
    files = cache_dir().glob("*-" + "?" * 32 + "/[!.]*")
    return {path.relative_to(cache_dir()): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(path.read_bytes()[::-1] + b"?"),
    ],
    ids=["missing", "cut short", "garbled"],
)
def test_any_damaged_file_is_made_again(corpus_of, damage):
    prepare(corpus := corpus_of(TEXT))
    sound = stored()
    for name in {path.name for path in sound}:
        for path in cache_dir().glob(f"*/{name}"):
            damage(path)
        prepare(corpus)
        assert stored() == sound, name


@pytest.mark.parametrize("room", [0, 200, 700, 1500])
def test_a_full_disk_is_named_and_spoils_nothing(corpus_of, tmp_path, monkeypatch, capsys, room):
    prepare(corpus := corpus_of(TEXT))
    sound = stored()
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path))
    with pytest.raises(StorageError, match=f"{tmp_path}.*Make room"), room_for(room):
        prepare(corpus)
    prepare(corpus)
    assert stored() == sound


def test_counts_that_were_cut_short_are_not_kept(corpus_of, capsys):
    corpus = corpus_of(" ".join(f"w{i}" for i in range(400)))
    with pytest.raises(StorageError), room_for(2400):  # enough for every file but the counts
        word_store(corpus, WordSplitter())
    np.testing.assert_array_equal(word_store(corpus, WordSplitter()).counts, [1] * 400)


def test_a_read_only_cache_serves_what_it_has(corpus_of, monkeypatch):
    prepare(corpus := corpus_of(TEXT))
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)  # so that there are digests to remember
    before, other = contents(cache_dir()), corpus_of("other")
    with read_only(cache_dir()):
        prepare(corpus)
        with pytest.raises(UserError, match=r"Read-only file system.*JAXPT_CACHE_DIR"):
            prepare(other)
    assert contents(cache_dir()) == before


def test_a_garbled_digest_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    (tmp_path / "a").write_text("abc")
    (digest,) = cache.file_digests([tmp_path / "a"])
    (memo,) = cache_dir().glob("digests-*/*")
    memo.write_text(memo.read_text().replace(digest, digest[::-1]))
    assert cache.file_digests([tmp_path / "a"])[0].startswith("ba7816bf")  # FIPS 180's example


MAKER = """
import sys
from jaxpt.data.cache import cached_folder

def build(draft):
    (draft / "file").write_text("theirs")
    print("building", flush=True)
    sys.stdin.read()

cached_folder("kind", {}, build)
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_second_process_waits_for_the_first_or_takes_over(monkeypatch, is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MAKER], **pipes) as first:
        assert first.stdout.readline() == b"building\n"
        monkeypatch.setattr(cache, "_QUIET_SECONDS", 0)
        monkeypatch.setattr(
            cache, "notice", lambda _: first.kill() if is_killed else first.stdin.close()
        )
        folder = cache.cached_folder("kind", {}, lambda draft: (draft / "file").write_text("mine"))
    assert (folder / "file").read_text() == ("mine" if is_killed else "theirs")
