"""The form of an entry in the catalogue of data sets."""

import dataclasses
import functools
import gzip
import json
import tarfile
from collections.abc import Callable, Mapping
from typing import IO

from jaxpt.data.download import fetched

UNSTATED = "published for research; see the source"


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    sha256: str  # checked on download only: files that the user supplies are taken as they are
    folder: str | None = None  # for an archive: the folder in it that holds the files


@dataclasses.dataclass(frozen=True)
class File:
    path: str  # under the data folder, where it may also lie compressed
    download: Download | None = None
    examples: int | None = None  # as published
    make: Callable[[IO[bytes]], bytes] | None = None  # for a file that is derived from the download

    @property
    def member(self) -> str:
        """Its name in the archive, or "" if the download is the file itself."""
        if self.download is None or self.download.folder is None:
            return ""
        return f"{self.download.folder}/{self.path.rpartition('/')[2]}".lstrip("/")


@dataclasses.dataclass(frozen=True)
class DataSet:
    summary: str
    credit: str
    licence: str
    splits: Mapping[str, File]  # the first is the default
    package: tuple[str, str] | None = None  # the Python package that holds the files, and its extra
    preparation: str = ""  # how to make it, where it is too large or too restricted to download
    tfds: str = ""  # the TensorFlow data set that it stands for; it then has no files


_WIKIPEDIA = ("Wikipedia's contributors", "CC BY-SA 3.0")


def _in_tfds(summary: str, credit: str, licence: str, name: str, needs: str) -> DataSet:
    preparation = (
        f"Prepare it once, with {needs} installed: tfds build {name} --file_format=array_record"
    )
    return DataSet(summary, credit, licence, {}, preparation=preparation, tfds=name)


def _sentences(summary: str, name: str, articles: str) -> DataSet:
    preparation = (
        f"Make it with: jaxpt data clean '{articles}' --sentences --keep-similar "
        f"--out {{data}}/{name}/wiki.jsonl.gz"
    )
    return DataSet(summary, *_WIKIPEDIA, {"train": File(name)}, preparation=preparation)


def _published(summary: str, credit: str, path: str, origin: str) -> DataSet:
    preparation = f"Get {origin} from its authors, and put it at {{data}}/published/{path}."
    files = {"model": File(f"published/{path}")}
    return DataSet(f"a model: {summary}", credit, UNSTATED, files, preparation=preparation)


LARGE_CORPORA = {
    "lm1b": _in_tfds(
        "the 1B Word benchmark: 30 million sentences of news, shuffled",
        "Chelba et al. (2013)",
        UNSTATED,
        "lm1b",
        "tensorflow",
    ),
    "wikipedia": _in_tfds(
        "English Wikipedia of June 2023",
        *_WIKIPEDIA,
        "wikipedia/20230601.en",
        "tensorflow and tensorflow-datasets[wikipedia]",
    ),
    "wikipedia-sentences": _sentences(
        "all of `wikipedia`, with a sentence on each line", "wikipedia-sentences", "wikipedia"
    ),
    "wiki-sentences": _sentences(
        "about ten million words of Wikipedia, with a sentence on each line",
        "wiki-sentences",
        "wikipedia:train[:20000]",
    ),
    "openwebtext": DataSet(
        "8 million web pages, chosen as WebText's were",
        "Gokaslan and Cohen (2019)",
        "CC0 for the collection; the pages are their authors'",
        {"train": File("openwebtext")},
        preparation=(
            "Put the Parquet files of the Hugging Face data set Skylion007/openwebtext in "
            "{data}/openwebtext/."
        ),
    ),
    "c4": _in_tfds(
        "365 million English web pages from Common Crawl, cleaned",
        "Raffel et al. (2020)",
        "Common Crawl's terms",
        "c4/en",
        "tensorflow, tensorflow-datasets[c4] and a Beam cluster",
    ),
    "wmt14-de-en": _in_tfds(
        "4.5 million pairs in German and English; newstest2013 validates, and newstest2014 tests",
        "Bojar et al. (2014)",
        UNSTATED,
        "wmt14_translate/de-en",
        "tensorflow",
    ),
}

_GLOVE, _FLAIR = "Pennington et al. (2014)", "Akbik et al. (2018)"
PUBLISHED_MODELS = {
    "glove-6b": _published("GloVe, uncased", _GLOVE, "glove.6B.300d.txt", "glove.6B.zip"),
    "glove-840b": _published("GloVe, cased", _GLOVE, "glove.840B.300d.txt", "glove.840B.300d.zip"),
    "fasttext-wiki": _published(
        "fastText of English Wikipedia", "Bojanowski et al. (2017)", "wiki.en.bin", "wiki.en.zip"
    ),
    "cove-wmt": _published(
        "CoVe's BiLSTM, for glove-840b", "McCann et al. (2017)", "wmtlstm.pth", "the wmtlstm file"
    ),
    "elmo-original": _published(
        "ELMo of the 1B Word benchmark",
        "Peters et al. (2018)",
        "elmo",
        "a folder with the options and weights of elmo_2x4096_512_2048cnn_2xhighway",
    ),
    "flair-forward": _published("Flair", _FLAIR, "news-forward.pt", "the news-forward model"),
    "flair-backward": _published("Flair", _FLAIR, "news-backward.pt", "the news-backward model"),
}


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


_ARC = "https://ai2-public-datasets.s3-us-west-2.amazonaws.com/arc/ARC-V1-Feb2018.zip"
_ARC_SHA256 = "6d2d5ab50b2ceec6ba5f79c921be77cf2de712ea25a2b3f4fff3acc101cecfa0"
_OPENBOOKQA = Download(
    "https://s3-us-west-2.amazonaws.com/ai2-website/data/OpenBookQA-V1-Sep2018.zip",
    "82368cf05df2e3b309c17d162e10b888b4d768fad6e171e0a041954c8553be46",
    folder="OpenBookQA-V1-Sep2018/Data/Main",
)
_LAMBADA = Download(
    "https://openaipublic.blob.core.windows.net/gpt-2/data/lambada_test.jsonl",
    "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226",
)
_DPRD = "https://s3.amazonaws.com/datasets.huggingface.co/definite_pronoun_resolution"
_GPT3 = "https://raw.githubusercontent.com/openai/gpt-3/master/data"
_HELLASWAG = "https://raw.githubusercontent.com/rowanz/hellaswag/master/data"

_ARITHMETIC = {
    "two_digit_addition": "75a54b7a3db3b23369df74fe440c23025f3d3c51f664300bd3d56632b2617b3d",
    "two_digit_subtraction": "da956066ff108c00b341d360567472784f5fd872d6465071b44a14291205bc03",
    "three_digit_addition": "124865e30efd2abfbc1855dd34c218fc02d32d780ace970ab9b4ea3fa74c798b",
    "three_digit_subtraction": "7fc6aaedcb0e2bd17c398dd4147c5585b1e608278a8e98b914e69656707d6a29",
    "four_digit_addition": "459c6f75baa2e8d7cf50bdd07db6d0ca9133a6b137d95d09267db85b6e07f391",
    "four_digit_subtraction": "0c47db40a10c052ef0cf732a9ef2edaa53d66377d43eb47a9c382d33a8af7102",
    "five_digit_addition": "30ada42efe315b958c6e9649274005d3b720e50298e92c3a2d321f8996e58f54",
    "five_digit_subtraction": "8b98ccfc943cbf9193bcf1984954aa0b1a4527016072d972a2b055cc1482ca3c",
    "two_digit_multiplication": "5613d1d1cc3b2c03edc1990252247d34c10ec82944b2cdeb19e71b00f237f431",
    "single_digit_three_ops": "08b34e3272a8ff1d4932d63f251519d14c485c38d582366e1e323d0b859c3925",
    "six_digit_addition": "32fd2b1ecb44dd3960a63dc8ce75e51eb0dc7ba9e122f1aad415ca8c60ed7688",
    "six_digit_subtraction": "a1b3dfb4d56409a8080be56a9f6674c315cf9d365717f7dac37c3debee6ae687",
    "sum_of_digits": "45f0cf38a06ef862bc4cfb5782a87cb019be3e60a0a9a10e53967a30ef90366d",
}
_SCRAMBLING = {
    "cycle_letters_in_word": "1689c9002bb8c5988bf5f05e977c9db92f57932c1b5a38998c29ac0dd71e1d42",
    "mid_word_1_anagrams": "6768a86896083199de4815d4964cb2f6f1046476cfd80c2a562784f182905979",
    "mid_word_2_anagrams": "c3d839d09a7954b78a27cd2cd75d4ed0488656c56ef4dbd741a005343826cb01",
    "random_insertion_in_word": "72e65d83da53d15752ee0c47379509de149ddbad32d61184e5991df29616b78a",
    "reversed_words": "133a08f875cd6c1ef8608a3233571a773881cc27b1c707de738cc6543439332a",
}


def _file(path: str, address: str, sha256: str, examples: int) -> File:
    return File(path, Download(f"{address}/{path.rpartition('/')[2]}", sha256), examples)


def _synthetic(summary: str, checksums: dict[str, str], suffix: str, examples: int) -> DataSet:
    splits = {
        name: _file(f"gpt3-tasks/{name}{suffix}", _GPT3, sha256, examples)
        for name, sha256 in checksums.items()
    }
    return DataSet(summary, "Brown et al. (2020)", UNSTATED, splits)


def _arc(level: str, *sizes: int) -> DataSet:
    download = Download(_ARC, _ARC_SHA256, folder=f"ARC-V1-Feb2018-2/ARC-{level}")
    names = {"test": "Test", "valid": "Dev", "train": "Train"}
    splits = {
        split: File(f"arc/ARC-{level}-{name}.jsonl", download, size)
        for (split, name), size in zip(names.items(), sizes, strict=True)
    }
    summary = f"ARC: science questions from school examinations, the {level.lower()} set"
    return DataSet(summary, "Clark et al. (2018)", "CC BY-SA 4.0", splits)


PROMPT_SETS = {
    "ptb": DataSet(
        "the Penn Treebank's text, in lower case with rare words as <unk>",
        "Marcus et al. (1993); Mikolov et al. (2010)",
        "the LDC's terms",
        {
            split: File(f"ptb/ptb.{split}.txt", examples=lines)
            for split, lines in {"train": 42_068, "valid": 3_370, "test": 3_761}.items()
        },
    ),
    "lambada": DataSet(
        "passages of novels whose last word needs the whole passage; OpenAI's untokenised text",
        "Paperno et al. (2016)",
        "CC BY 4.0",
        {"test": File("lambada/lambada_test.jsonl", _LAMBADA, 5_153)},
    ),
    "cbt": DataSet(
        "the Children's Book Test: missing common nouns and names, and the books",
        "Hill et al. (2015)",
        "GNU Free Documentation License",
        {
            **{
                f"{split}-{kind.lower()}": File(f"cbt/cbtest_{kind}_{split}_{n}ex.txt", examples=n)
                for split, n in {"valid": 2_000, "test": 2_500}.items()
                for kind in ("CN", "NE")
            },
            "valid-books": File("cbt/cbt_valid.txt"),
            "test-books": File("cbt/cbt_test.txt"),
        },
    ),
    "winograd": DataSet(
        "the 273 Winograd schemas",
        "Levesque et al. (2012)",
        "CC BY 4.0",
        {"test": File("wsc273/WSCollection.xml", examples=273)},
    ),
    "dprd": DataSet(
        "definite pronoun resolution",
        "Rahman and Ng (2012)",
        UNSTATED,
        {
            "test": _file(
                "dprd/test.c.txt",
                _DPRD,
                "cf1cf025e1d59a5b363e6dcfbd5a13aae8a9830831ac16fd7f865aca7a1559d8",
                564,
            ),
            "train": _file(
                "dprd/train.c.txt",
                _DPRD,
                "c310158d0cbac1a556e3284e6c167f4478271d8d50b0b9d15dfe428c905a0867",
                1_322,
            ),
        },
    ),
    "coqa": DataSet(
        "CoQA: conversations about passages",
        "Reddy et al. (2019)",
        "by the passage's origin; see the source",
        {"valid": File("coqa/coqa-dev-v1.0.json", examples=7_983)},
    ),
    "cnn-dailymail": DataSet(
        "news articles with their highlights: a folder of tables",
        "Hermann et al. (2015); See et al. (2017)",
        "Apache 2.0; the articles are their publishers'",
        {"test": File("cnn-dailymail", examples=11_490)},
    ),
    "wmt14-fr-en": DataSet(
        "news in English and French: newstest2014, and newstest2013 for validation",
        "Bojar et al. (2013, 2014)",
        UNSTATED,
        {
            f"{split}.{language}": File(f"wmt14-fr-en/newstest{year}.{language}", examples=lines)
            for split, year, lines in [("test", 2014, 3_003), ("valid", 2013, 3_000)]
            for language in ("en", "fr")
        },
    ),
    "hellaswag": DataSet(
        "HellaSwag: which of four endings is right?",
        "Zellers et al. (2019)",
        "MIT",
        {
            "valid": _file(
                "hellaswag/hellaswag_val.jsonl",
                _HELLASWAG,
                "0aa3b88843990f3f10a97b9575c94d7b71fb2205240ba04ae4884d9e9c992588",
                10_042,
            ),
            "train": _file(
                "hellaswag/hellaswag_train.jsonl",
                _HELLASWAG,
                "dae5e69249868cb9fe4e23ff925c60b66169564cfb7072d793cd7356a2b69f8d",
                39_905,
            ),
        },
    ),
    "arc-easy": _arc("Easy", 2_376, 570, 2_251),
    "arc-challenge": _arc("Challenge", 1_172, 299, 1_119),
    "openbookqa": DataSet(
        "OpenBookQA: questions on elementary science",
        "Mihaylov et al. (2018)",
        UNSTATED,
        {
            "test": File("openbookqa/test.jsonl", _OPENBOOKQA, 500),
            "valid": File("openbookqa/dev.jsonl", _OPENBOOKQA, 500),
            "train": File("openbookqa/train.jsonl", _OPENBOOKQA, 4_957),
        },
    ),
    "arithmetic": _synthetic("GPT-3's sums in words", _ARITHMETIC, ".jsonl", 2_000),
    "scrambling": _synthetic("GPT-3's scrambled words", _SCRAMBLING, ".jsonl.gz", 10_000),
}
