"""Each reproduction's commands, and the published figures that it is held against."""

from typing import NamedTuple

GPT2 = "openai-community/gpt2"


def _trained(name: str, config: str, keys: str, task: str) -> list[str]:
    return [f"jaxpt train {config} --workdir runs/{name} {keys}", f"jaxpt eval runs/{name} {task}"]


_TABLE_7 = {
    "ner-fine-tuned": ("documents", ""),
    "ner-last-layer": ("features", " encoder.mix=top"),
    "ner-last-four": ("features", " encoder.mix=last_four"),
    "ner-all-layers": ("features", ""),
}
_EVALUATIONS = {
    "squad": "distilbert/distilbert-base-cased-distilled-squad squad",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english glue:sst2",
    "ner": "dslim/bert-base-NER conll2003",
    "gpt2-wikitext-103": f"{GPT2} wikitext-103",
    "gpt2-ptb": f"{GPT2} ptb",
    "gpt2-lambada": f"{GPT2} lambada --rule filtered",
    **{f"gpt2-{task}": f"{GPT2} {task}" for task in ("cola", "sst2", "dprd", "winograd")},
    **{
        f"gpt2-{task}": f"{GPT2} {task} --describe false"
        for task in ("storycloze", "arc-easy", "arc-challenge", "openbookqa")
    },
    "gpt2-addition": f"{GPT2} arithmetic --data arithmetic:two_digit_addition --shots 4 "
    "--max-new-tokens 4",
}

# The last command of each prints the result.
COMMANDS: dict[str, list[str]] = {
    **{
        name: _trained(
            name,
            f"conll2003:{variant}",
            f"init=google-bert/bert-base-cased{keys}",
            "conll2003 --data conll2003:valid",
        )
        for name, (variant, keys) in _TABLE_7.items()
    },
    **{
        name: _trained(name, f"glue:{name}", "init=google-bert/bert-base-uncased", f"glue:{name}")
        for name in ("mrpc", "rte", "cola", "stsb")
    },
    **{name: [f"jaxpt eval {arguments}"] for name, arguments in _EVALUATIONS.items()},
    "squad-peer": ["python -m experiments.reproductions.squad"],
    "gpt2-ptb-forms": ["python -m experiments.reproductions.ptb"],
    "gpt2-harness": ["python -m experiments.reproductions.harness"],
}


class Row(NamedTuple):
    label: str
    cell: str
    metric: str
    theirs: str = ""  # as it was published


# By the name that marks a table's place in the page, whose text gives the sources.
TABLES = {
    "bert-ner": [
        Row("Fine-tuned", "ner-fine-tuned", "f1", "96.4"),
        Row("Frozen: the last layer", "ner-last-layer", "f1", "94.9"),
        Row("Frozen: the last four, concatenated", "ner-last-four", "f1", "96.1"),
        Row("Frozen: a weighted sum of all", "ner-all-layers", "f1", "95.5"),
    ],
    "bert-glue": [
        Row("MRPC, accuracy", "mrpc", "accuracy", "84.36 ± 1.09"),
        Row("MRPC, F1", "mrpc", "f1", "88.97 ± 0.72"),
        Row("RTE, accuracy", "rte", "accuracy", "64.76 ± 1.04"),
        Row("CoLA, Matthews", "cola", "matthews", "59.04 ± 1.06"),
        Row("STS-B, Pearson", "stsb", "pearson", "88.94 ± 0.07"),
        Row("STS-B, Spearman", "stsb", "spearman", "88.63 ± 0.07"),
    ],
    "fine-tuned": [
        Row("SQuAD 1.1, development F1", "squad", "f1", "87.00; in the card's text, 87.1"),
        Row("SST-2, development accuracy", "sst2", "accuracy", "91.06; in the card's text, 91.3"),
        Row("CoNLL-2003, test F1", "ner", "f1", "91.3"),
        Row("Its precision", "ner", "precision", "90.7"),
        Row("Its recall", "ner", "recall", "91.9"),
    ],
    "gpt2": [
        Row("WikiText-103, per word", "gpt2-wikitext-103", "word_perplexity", "37.50"),
        Row("PTB, per word", "gpt2-ptb", "word_perplexity", "65.85"),
        Row("LAMBADA, perplexity", "gpt2-lambada", "perplexity", "35.13"),
        Row("LAMBADA, accuracy with the filter", "gpt2-lambada", "accuracy", "45.99"),
        Row("Without it", "gpt2-lambada", "unfiltered_accuracy"),
        Row("On the last token alone", "gpt2-lambada", "last_token_accuracy"),
    ],
    "zero-shot": [
        Row("CoLA, Matthews", "gpt2-cola", "matthews"),
        Row("SST-2", "gpt2-sst2", "accuracy"),
        Row("DPRD", "gpt2-dprd", "accuracy"),
        Row("Winograd schemas", "gpt2-winograd", "accuracy"),
        Row("Story Cloze", "gpt2-storycloze", "accuracy"),
        Row("ARC, easy", "gpt2-arc-easy", "accuracy"),
        Row("ARC, challenge", "gpt2-arc-challenge", "accuracy"),
        Row("OpenBookQA", "gpt2-openbookqa", "accuracy"),
        Row("Two-digit addition, four shots", "gpt2-addition", "accuracy"),
    ],
}
