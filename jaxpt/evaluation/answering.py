"""Answers that are spans of a passage: exact match and F1, as SQuAD 1.1 defines them."""

from jaxpt.data import catalogue
from jaxpt.data.squad import read_questions
from jaxpt.evaluation.labelled import own_data, sample_of
from jaxpt.evaluation.result import Result
from jaxpt.tasks.span.task import Answerer


def span(model: Answerer, data: str | None = None, limit: int | None = None) -> Result:
    """By default, on the run's `data.valid`."""
    data, config = data or own_data(model, "span"), model.task.config
    questions, protocol = sample_of(
        read_questions(catalogue.locate(data, "valid")), data, "valid", limit
    )
    model.task.check_records(questions)
    protocol |= {
        "answers": "the best of each question's, without case, punctuation or articles",
        "max_length": config.encoder.max_length,
        "stride": model.task.stride,
        "max_question_length": config.data.max_question_length,
        "max_answer_length": config.data.max_answer_length,
    }
    metrics = model.measure(questions)
    return Result(task="span", protocol=protocol, examples=len(questions), metrics=metrics)


def squad(model: Answerer, data: str = "squad", limit: int | None = None) -> Result:
    """The development set of SQuAD 1.1."""
    return span(model, data, limit) | {"task": "squad"}
