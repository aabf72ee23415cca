"""The catalogue's sets for classification and multiple choice."""

import functools
import json
import tarfile
from typing import IO

from jaxpt.data.download import fetched
from jaxpt.data.entries import UNSTATED, DataSet, Download, File

_MRPC = "https://dl.fbaipublicfiles.com/senteval/senteval_data/msr_paraphrase_"
_MRPC_TRAIN = Download(
    f"{_MRPC}train.txt", "60a9b09084528f0673eedee2b69cb941920f0b8cd0eeccefc464a98768457f89"
)
_MRPC_TEST = Download(
    f"{_MRPC}test.txt", "a04e271090879aaba6423d65b94950c089298587d9c084bf9cd7439bd785f784"
)
_MRPC_DEV_IDS = Download(
    "https://dl.fbaipublicfiles.com/glue/data/mrpc_dev_ids.tsv",
    "971d7767d81b997fd9060ade0ec23c4fc31cbb226a55d1bd4a1bac474eb81dc7",
)
_DIAGNOSTIC = Download(
    "https://bit.ly/2BOtOJ7", "0e13510b1bb14436ff7e2ee82338f0efb0133ecf2e73507a697dc210db3f05fd"
)
_SST = Download(
    "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip",
    "5c613a4f673fc74097d523a2c83f38e0cc462984d847b82c7aaf36b01cbbbfcc",
    folder="trees",
)
_SNLI = Download(
    "https://nlp.stanford.edu/projects/snli/snli_1.0.zip",
    "afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e",
    folder="snli_1.0",
)
_RACE = Download(
    "http://www.cs.cmu.edu/~glai1/data/race/RACE.tar.gz",
    "b2769cc9fdc5c546a693300eb9a966cec6870bd349fbc44ed5225f8ad33006e5",
)
_GLUE_CHECKSUMS = {
    "CoLA": "f212fcd832b8f7b435fb991f101abf89f96b933ab400603bf198960dfc32cbff",
    "SST-2": "d67e16fb55739c1b32cdce9877596db1c127dc322d93c082281f64057c16deaa",
    "STS-B": "e60a6393de5a8b5b9bac5020a1554b54e3691f9d600b775bd131e613ac179c85",
    "QQP": "40e7c862c04eb26ee04b67fd900e76c45c6ba8e6d8fab4f8f1f8072a1a3fbae0",
    "MNLI": "e7c1d896d26ed6caf700110645df426cc2d8ebf02a5ab743d5a5c68ac1c83633",
    "QNLIv2": "e634e78627a29adaecd4f955359b22bf5e70f2cbd93b493f2d624138a0c0e5f5",
    "RTE": "6bf86de103ecd335f3441bd43574d23fef87ecc695977a63b82d5efb206556ee",
    "WNLI": "ae0e8e4d16f4d46d4a0a566ec7ecceccfd3fbfaa4a7a4b4e02848c0f2561ac46",
}
_FILE_NAMES = {"train": "train", "valid": "dev", "test": "test"}


def _splits(path: str, download: Download, *sizes: int) -> dict[str, File]:
    pairs = zip(_FILE_NAMES.items(), sizes, strict=True)
    return {split: File(path.format(name), download, size) for (split, name), size in pairs}


def _glue_download(archive: str) -> Download:
    url = f"https://dl.fbaipublicfiles.com/glue/data/{archive}.zip"
    return Download(url, _GLUE_CHECKSUMS[archive], folder=archive.removesuffix("v2"))


def _glue(archive: str, *sizes: int) -> dict[str, File]:
    download = _glue_download(archive)
    return _splits(f"glue/{download.folder}/{{}}.tsv", download, *sizes)


def _mnli(name: str, examples: int) -> File:
    return File(f"glue/MNLI/{name}.tsv", _glue_download("MNLI"), examples)


def _mrpc_part(is_dev: bool, corpus: IO[bytes]) -> bytes:
    """GLUE's development set is a listed part of the corpus's training file."""
    with fetched(_MRPC_DEV_IDS.url, _MRPC_DEV_IDS.sha256) as listing:
        dev = {tuple(line.split()) for line in listing}
    header, *rows = corpus
    return header + b"".join(r for r in rows if (tuple(r.split(b"\t")[1:3]) in dev) == is_dev)


def _mrpc(name: str, examples: int) -> File:
    make = functools.partial(_mrpc_part, name == "dev")
    return File(f"glue/MRPC/{name}.tsv", _MRPC_TRAIN, examples, make)


def _race_part(folder: str, archive: IO[bytes]) -> bytes:
    """The archive has a file for each article, which becomes a line."""
    articles = {}
    with tarfile.open(fileobj=archive) as tarred:
        for member in tarred:
            if member.name.startswith(folder) and (file := tarred.extractfile(member)):
                articles[member.name] = json.dumps(json.load(file)) + "\n"
    return "".join(articles[name] for name in sorted(articles)).encode()


def _race(level: str, *sizes: int) -> dict[str, File]:
    return {
        f"{split}-{level}": File(
            f"race/{name}-{level}.jsonl",
            _RACE,
            size,
            functools.partial(_race_part, f"RACE/{name}/{level}/"),
        )
        for (split, name), size in zip(_FILE_NAMES.items(), sizes, strict=True)
    }


TASK_SETS = {
    "cola": DataSet(
        "GLUE: is a sentence grammatical?",
        "Warstadt et al. (2019)",
        UNSTATED,
        _glue("CoLA", 8_551, 1_043, 1_063),
    ),
    "sst2": DataSet(
        "GLUE: the sentiment of film reviews",
        "Socher et al. (2013)",
        UNSTATED,
        _glue("SST-2", 67_349, 872, 1_821),
    ),
    "mrpc": DataSet(
        "GLUE: paraphrases in the news",
        "Dolan and Brockett (2005)",
        "Microsoft Research's terms",
        {
            "train": _mrpc("train", 3_668),
            "valid": _mrpc("dev", 408),
            "test": File("glue/MRPC/test.tsv", _MRPC_TEST, 1_725),
        },
    ),
    "stsb": DataSet(
        "GLUE: how alike two sentences are, from 0 to 5",
        "Cer et al. (2017)",
        "scores CC BY-SA 4.0; for the texts, see the source",
        _glue("STS-B", 5_749, 1_500, 1_379),
    ),
    "qqp": DataSet(
        "GLUE: duplicate questions on Quora",
        "Iyer et al. (2017)",
        "Quora's terms, for non-commercial use",
        _glue("QQP", 363_846, 40_430, 390_965),
    ),
    "mnli": DataSet(
        "GLUE: inference in many genres",
        "Williams et al. (2018)",
        "mostly the OANC's; see the source",
        {
            "train": _mnli("train", 392_702),
            "valid": _mnli("dev_matched", 9_815),
            "valid-mismatched": _mnli("dev_mismatched", 9_832),
            "test": _mnli("test_matched", 9_796),
            "test-mismatched": _mnli("test_mismatched", 9_847),
            "diagnostic": File("glue/diagnostic/diagnostic.tsv", _DIAGNOSTIC, 1_104),
        },
    ),
    "qnli": DataSet(
        "GLUE: does a sentence answer a question?",
        "Rajpurkar et al. (2016); Wang et al. (2019)",
        "CC BY-SA 4.0",
        _glue("QNLIv2", 104_743, 5_463, 5_463),
    ),
    "rte": DataSet(
        "GLUE: textual entailment",
        "Dagan et al. (2006), and the later RTE challenges",
        UNSTATED,
        _glue("RTE", 2_490, 277, 3_000),
    ),
    "wnli": DataSet(
        "GLUE: Winograd schemas as entailment",
        "Levesque et al. (2012)",
        "CC BY 4.0",
        _glue("WNLI", 635, 71, 146),
    ),
    "sst5": DataSet(
        "the sentiment of film reviews, in five classes",
        "Socher et al. (2013)",
        UNSTATED,
        _splits("sst5/{}.txt", _SST, 8_544, 1_101, 2_210),
    ),
    "snli": DataSet(
        "inference between image captions",
        "Bowman et al. (2015)",
        "CC BY-SA 4.0",
        _splits("snli/snli_1.0_{}.jsonl", _SNLI, 549_367, 9_842, 9_824),  # with an agreed label
    ),
    "storycloze": DataSet(
        "Story Cloze, spring 2016: which of two endings is right?",
        "Mostafazadeh et al. (2016)",
        "free on registration with the authors",
        {
            "valid": File("storycloze/cloze_test_spring2016_val.csv", examples=1_871),
            "test": File("storycloze/cloze_test_spring2016_test.csv", examples=1_871),
        },
    ),
    "race": DataSet(
        "reading comprehension from school examinations",
        "Lai et al. (2017)",
        "non-commercial research only",
        _race("middle", 25_421, 1_436, 1_436) | _race("high", 62_445, 3_451, 3_498),
    ),
}
