"""The catalogue's translation sets. A split is named SPLIT.LANGUAGE, so NAME:SPLIT is a prefix."""

import gzip
from typing import IO

from jaxpt.data.entries import DataSet, Download, File

_MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
_SPLITS = {"train": ("train", 29_000), "valid": ("val", 1_014), "test": ("test_2016_flickr", 1_000)}
_SHA256 = {
    "train.en": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "valid.en": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "valid.de": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "test.en": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test.de": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
}


def _unpacked(file: IO[bytes]) -> bytes:
    return gzip.decompress(file.read())


def _multi30k(name: str) -> File:
    split, language = name.split(".")
    prefix, pairs = _SPLITS[split]
    download = Download(f"{_MULTI30K}/{prefix}.{language}.gz", _SHA256[name])
    return File(f"multi30k/{prefix}.{language}", download, pairs, _unpacked)


PARALLEL_SETS = {
    "multi30k": DataSet(
        "descriptions of pictures in English and German; the test set is that of 2016",
        "Elliott, Frank, Sima'an and Specia (2016)",
        "non-commercial research and education, as Flickr30K",
        {name: _multi30k(name) for name in _SHA256},
    )
}
