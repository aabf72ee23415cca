"""The catalogue's sets for language models to be prompted with."""

from jaxpt.data.entries import UNSTATED, DataSet, Download, File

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
