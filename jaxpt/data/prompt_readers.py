"""The files of zero- and few-shot tasks, as rows of the fields that their prompts name."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpt.core.errors import UserError
from jaxpt.data import json_values
from jaxpt.data.choices import choices_of, read_questions
from jaxpt.data.labelled import as_text, read_labelled
from jaxpt.data.labelled_sets import LABELLED_SETS
from jaxpt.data.parallel import Languages, ParallelText
from jaxpt.data.tables import Row, read_table, table_text


def read_columns(path: str, *names: str) -> list[Row]:
    return read_table(path, [{name: name for name in names}])


def read_sentences(name: str, path: str) -> Iterator[Row]:
    """A set of single sentences from GLUE. Labels are spelt as TFDS names them."""
    known = LABELLED_SETS[name]
    for place, texts, label in read_labelled(
        path, [*known.layouts, {"text": "text", "label": "label"}]
    ):
        yield Row(place, {"sentence": texts[0], "label": known.labels.get(label, label)})


def read_choices(path: str) -> Iterator[Row]:
    """What `read_questions` reads. `text` is the context and the question together."""
    for place, context, question, choices, label in read_questions(path):
        fields = {"context": context, "question": question, "choices": choices, "label": label}
        yield Row(place, {**fields, "text": f"{context} {question}".strip()})


def read_lambada(path: str) -> Iterator[Row]:
    """The last word is what follows the last space, even if a line ends within it."""
    for place, values in read_columns(path, "text"):
        passage, _, word = as_text(place, "text", values["text"]).rpartition(" ")
        if not passage:
            raise UserError(f"{place}: the text has no space, so no word can be held back.")
        yield Row(place, {"passage": passage, "word": word})


def read_hellaswag(path: str) -> Iterator[Row]:
    for place, values in read_columns(path, "activity_label", "ctx_a", "ctx_b", "endings", "label"):
        topic, story, opening = (
            as_text(place, name, values[name]) for name in ("activity_label", "ctx_a", "ctx_b")
        )
        context = _without_markup(f"{topic}: {story} {opening.capitalize()}")
        endings = [_without_markup(ending) for ending in choices_of(place, values["endings"])]
        yield Row(place, {"context": context, "endings": endings, "label": values["label"]})


def _without_markup(text: str) -> str:
    """WikiHow's [header] and [step] go, by the rule behind the usually quoted scores."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def read_science_questions(path: str) -> Iterator[Row]:
    """ARC and OpenBookQA."""
    for place, values in read_columns(path, "question", "answerKey"):
        try:
            stem, choices = values["question"]["stem"], values["question"]["choices"]
            texts, keys = [c["text"] for c in choices], [str(c["label"]) for c in choices]
        except (KeyError, TypeError):
            raise UserError(
                f"{place}: the question needs a stem, and choices with a text and a label each."
            ) from None
        choices_of(place, texts)
        if (key := as_text(place, "answerKey", values["answerKey"])) not in keys:
            raise UserError(f"{place}: the answerKey {key!r} is none of {keys}. Mend it.")
        yield Row(place, {"question": stem, "choices": texts, "label": keys.index(key)})


def read_translations(source: str, target: str, path: str) -> Iterator[Row]:
    """Parallel text, which the source language's file may stand for too."""
    prefix = re.sub(rf"\.{source}(\.(gz|bz2|xz))?$", "", path)
    for number, pair in enumerate(ParallelText(prefix, Languages(source, target), "test"), 1):
        if "".join(pair).strip():
            yield Row(f"{path}, line {number}", {"source": pair[0], "target": pair[1]})


def read_coqa(path: str) -> list[Row]:
    """One row for each turn, with the true answers to the earlier turns as its history."""
    try:
        stories = list(json_values.decode(path, table_text(path))["data"])
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (KeyError, TypeError):
        raise UserError(f'{path} has no "data" list. Give a file in CoQA\'s layout.') from None
    rows = list[Row]()
    for number, story in enumerate(stories, 1):
        try:
            rows += _turns(f"{path}, story {number}", story)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{path}, story {number} needs a story, and lists of questions and answers of one "
                "length, with an input_text in each."
            ) from None
    return rows


def _turns(place: str, story: Mapping[str, Any]) -> Iterator[Row]:
    lists = [story["questions"], story["answers"], *story.get("additional_answers", {}).values()]
    history = ""
    for number, turn in enumerate(zip(*lists, strict=True), 1):
        question, *answers = (part["input_text"] for part in turn)
        fields = {"story": story["story"], "history": history, "question": question}
        yield Row(f"{place}, turn {number}", {**fields, "answers": answers})
        history += f"Q: {question}\n\nA: {answers[0]}\n\n"
