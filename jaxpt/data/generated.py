"""Seeded nonsense in the layout of each named set, so that any table can run from nothing."""

import csv
import functools
import io
import json
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from jaxpt.data.catalogue import CATALOGUE
from jaxpt.data.labelled import LABELLED_SETS
from jaxpt.utils.files import write_bytes

_PEOPLE = ("Ada", "Boris", "Chen", "Dana")
_VERBS = ("sold", "painted", "found", "carried", "forgot", "mended")
_ADJECTIVES = ("red", "old", "small", "heavy", "new", "broken")
_NOUNS = ("boat", "door", "apple", "map", "lamp", "chair", "drum", "coat")
_PLACES = ("North Haven", "South Port", "East Bridge", "West Field")
_EXAMPLES, _DOCUMENTS, _SENTENCES = 24, 300, 10


class _Writer:
    """Each public method gives the text of one file."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def _words(self) -> list[str]:
        person, verb, adjective, noun = map(
            self._random.choice, (_PEOPLE, _VERBS, _ADJECTIVES, _NOUNS)
        )
        return [person, verb, "the", adjective, noun, "."]

    def _sentence(self) -> str:
        return " ".join(self._words())

    def _sentences(self, count: int) -> list[str]:
        return [self._sentence() for _ in range(count)]

    def _each(self, make: Callable[[], str]) -> str:
        return "".join(f"{make()}\n" for _ in range(_EXAMPLES))

    def _records(self, make: Callable[[], Mapping[str, Any]]) -> str:
        return self._each(lambda: json.dumps(make()))

    def corpus(self) -> str:
        def document(number: int) -> str:
            # A place is rare enough to become a phrase.
            place = [f"{self._random.choice(_PLACES)} ."] * (number % 2)
            return "\n".join(self._sentences(_SENTENCES) + place) + "\n\n"

        return "".join(map(document, range(_DOCUMENTS)))

    def lines(self) -> str:
        return self._each(self._sentence)

    def analogies(self, words: Iterable[str]) -> str:
        def section() -> str:
            return self._each(lambda: " ".join(self._random.sample(joined, 4)))

        joined = [word.replace(" ", "_") for word in words]
        return f": things\n{section()}: gram1-things\n{section()}"

    def similarities(self) -> str:
        return self._each(
            lambda: "\t".join([*self._random.sample(_NOUNS, 2), f"{self._random.random():.2f}"])
        )

    def labelled(self, name: str, is_json: bool) -> str:
        known, rows = LABELLED_SETS[name], []
        labels = list(known.labels) or ["0.5", "2.0", "4.5"]
        for number in range(_EXAMPLES):
            values = {
                "text": self._sentence(),
                "pair": self._sentence(),
                "label": labels[number % len(labels)],
            }
            rows.append({column: values[role] for role, column in known.layouts[0].items()})
        return "".join(f"{json.dumps(row)}\n" for row in rows) if is_json else _table(rows, "\t")

    def tagged(self, columns: int) -> str:
        tags = ("NNP B-NP B-PER", "VBD B-VP O", "DT B-NP O", "JJ I-NP O", "NN I-NP O", ". O O")

        def sentence() -> str:
            lines = (
                [word, *tag.split()][:columns]
                for word, tag in zip(self._words(), tags, strict=True)
            )
            return "".join(f"{' '.join(line)}\n" for line in lines)

        return self._each(sentence)

    def squad(self) -> str:
        def paragraph(number: int) -> dict[str, Any]:
            words = self._words()
            answers = [{"text": words[0], "answer_start": 0}]
            question = {"id": str(number), "question": f"Who {words[1]} it?", "answers": answers}
            return {"context": " ".join(words), "qas": [question]}

        return json.dumps(
            {"data": [{"title": "Things", "paragraphs": list(map(paragraph, range(_EXAMPLES)))}]}
        )

    def lambada(self) -> str:
        return self._records(lambda: {"text": " ".join(self._words() + self._words()[:-1])})

    def childrens_books(self) -> str:
        def question() -> str:
            *before, noun, _ = self._words()
            query = f"{' '.join(before)} XXXXX .\t{noun}\t\t{'|'.join(_NOUNS)}"
            return f"1 {self._sentence()}\n2 {query}\n"

        return self._each(question)

    def winograd(self) -> str:
        answers = "".join(f"<answer>{person}</answer>" for person in _PEOPLE[:2])
        schemas = self._each(
            lambda: (
                f"<schema><text><txt1>{self._sentence()}</txt1><pron>She</pron>"
                f"<txt2>left.</txt2></text><answers>{answers}</answers>"
                "<correctAnswer>A</correctAnswer></schema>"
            )
        )
        return f"<collection>\n{schemas}</collection>\n"

    def pronouns(self) -> str:
        return self._each(lambda: f"{self._sentence()} Then she left .\nshe\nAda,Dana\nAda\n")

    def coqa(self) -> str:
        def story() -> dict[str, Any]:
            words = self._words()
            turn = {"questions": [{"input_text": "Who?"}], "answers": [{"input_text": words[0]}]}
            return {"story": " ".join(words), **turn}

        return json.dumps({"data": [story() for _ in range(_EXAMPLES)]})

    def hellaswag(self) -> str:
        opening = {"activity_label": "Things", "ctx_b": "then", "label": 0}
        return self._records(
            lambda: opening | {"ctx_a": self._sentence(), "endings": self._sentences(4)}
        )

    def science(self) -> str:
        choices = [
            {"text": noun, "label": label} for noun, label in zip(_NOUNS, "ABCD", strict=False)
        ]
        return self._records(
            lambda: {"question": {"stem": self._sentence(), "choices": choices}, "answerKey": "A"}
        )

    def race(self) -> str:
        question = {"questions": ["Who?"], "options": [list(_PEOPLE)], "answers": ["A"]}
        return self._records(lambda: {"article": " ".join(self._sentences(2)), **question})

    def stories(self) -> str:
        names = [f"InputSentence{number}" for number in range(1, 5)]
        names += ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2", "AnswerRightEnding"]
        rows = (zip(names, [*self._sentences(6), "1"], strict=True) for _ in range(_EXAMPLES))
        return _table(list(map(dict, rows)), ",")

    def completions(self) -> str:
        return self._records(lambda: {"context": self._sentence(), "completion": " the"})


def _table(rows: list[dict[str, str]], delimiter: str) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


_WRITERS: dict[str, Callable[[_Writer], str]] = {
    **dict.fromkeys(("text8", "wikitext-2", "wiki-sentences"), _Writer.corpus),
    **dict.fromkeys(("wikitext-2-raw", "ptb", "multi30k", "wmt14-fr-en"), _Writer.lines),
    **dict.fromkeys(
        ("wordsim353", "simlex999", "rare-words", "mc30", "rg65", "scws"), _Writer.similarities
    ),
    **dict.fromkeys(("arc-easy", "arc-challenge", "openbookqa"), _Writer.science),
    **dict.fromkeys(("arithmetic", "scrambling"), _Writer.completions),
    "google-analogies": functools.partial(_Writer.analogies, words=_NOUNS),
    "phrase-analogies": functools.partial(_Writer.analogies, words=_PLACES),
    "conll2003": functools.partial(_Writer.tagged, columns=4),
    "conll2000": functools.partial(_Writer.tagged, columns=3),
    "squad": _Writer.squad,
    "lambada": _Writer.lambada,
    "cbt": _Writer.childrens_books,
    "winograd": _Writer.winograd,
    "dprd": _Writer.pronouns,
    "coqa": _Writer.coqa,
    "hellaswag": _Writer.hellaswag,
    "race": _Writer.race,
    "storycloze": _Writer.stories,
}


def is_generated(name: str) -> bool:
    return name in _WRITERS or name in LABELLED_SETS


def write_generated(folder: epath.Path, names: Iterable[str]) -> None:
    """Makes the folder stand in for `$JAXPT_DATA_DIR`, for these sets. Files that it has stay."""
    for name in names:
        for file in CATALOGUE[name].splits.values():
            if not (path := folder / file.path).exists():
                writer, is_json = _Writer(file.path), path.suffix == ".jsonl"
                text = (
                    writer.labelled(name, is_json)
                    if name in LABELLED_SETS
                    else _WRITERS[name](writer)
                )
                write_bytes(path, text.encode())
