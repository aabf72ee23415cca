"""Taggers: accuracy by word and, where the tags mark spans, F1 as `conlleval` computes it."""

from jaxpt.data import catalogue
from jaxpt.data.conll import read_tagged
from jaxpt.evaluation.labelled import own_data, sample_of
from jaxpt.evaluation.result import Result
from jaxpt.tasks.tag.task import Tagger


def tag(
    model: Tagger,
    data: str | None = None,
    limit: int | None = None,
    word_column: str | None = None,
    tag_column: str | None = None,
) -> Result:
    """By default, on the run's `data.valid`, and with its columns."""
    keys = model.task.config.data
    data = data or own_data(model, "tag")
    columns = {
        "word_column": word_column or keys.word_column,
        "tag_column": tag_column or keys.tag_column,
    }
    sentences, protocol = sample_of(
        read_tagged(catalogue.locate(data, "test"), **columns), data, "test", limit
    )
    model.task.check_records(sentences)
    metrics, types = model.report(sentences)
    protocol |= {
        **columns,
        "words": sum(len(sentence.words) for sentence in sentences),
        "spans": "exact type and ends, as in conlleval" if "f1" in metrics else None,
        "scheme": model.task.facts["scheme"],
        "max_length": model.task.config.encoder.max_length,
    }
    result = Result(task="tag", protocol=protocol, examples=len(sentences), metrics=metrics)
    if types:
        result["sections"] = types
    return result


def conll2003(
    model: Tagger, data: str = "conll2003", limit: int | None = None, tag_column: str | None = None
) -> Result:
    """The test set; `conll2003:valid` is the development set."""
    return tag(model, data, limit, tag_column=tag_column) | {"task": "conll2003"}


def conll2000(
    model: Tagger, data: str = "conll2000", limit: int | None = None, tag_column: str | None = None
) -> Result:
    return tag(model, data, limit, tag_column=tag_column) | {"task": "conll2000"}
