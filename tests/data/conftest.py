import itertools

import pytest

from jaxpt.data.corpus import Corpus


@pytest.fixture(scope="module")
def corpus_of(tmp_path_factory):
    """Makes a corpus with one file for each text."""
    root, numbers = tmp_path_factory.mktemp("corpora"), itertools.count()

    def make(*texts):
        paths = [root / f"{next(numbers)}.txt" for _ in texts]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return Corpus(paths)

    return make


@pytest.fixture(scope="module")
def tiny_shards():
    """Puts the ends of chunks and shards all over even the shortest text."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxpt.data.corpus._CHUNK_CHARACTERS", 6)
        patch.setattr("jaxpt.data.store._SHARD_BYTES", 130)
        yield


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXPT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
