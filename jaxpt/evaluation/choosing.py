"""Multiple choice: how often the likeliest choice is the right one."""

from typing import Any

from jaxpt.data.choices import read_questions
from jaxpt.data.corpus import files_of
from jaxpt.data.labelled import set_name
from jaxpt.evaluation.labelled import own_data, sample_of
from jaxpt.evaluation.result import Result
from jaxpt.tasks.multiple_choice.task import Chooser

# What a set's name stands for when it comes without a split.
_TEST_SETS = {"storycloze": ["storycloze:test"], "race": ["race:test-middle", "race:test-high"]}


def multiple_choice(model: Chooser, data: str | None = None, limit: int | None = None) -> Result:
    """By default, on the run's named set or its `data.valid`. The limit applies to each file."""
    trained_on = model.task.config.data.train
    own = set_name(trained_on[0] if isinstance(trained_on, list | tuple) else trained_on)
    data = str(data or own or own_data(model, "multiple_choice"))
    sections, protocols = list[dict[str, Any]](), []
    for file in _TEST_SETS.get(data) or files_of(data):
        questions, protocol = sample_of(read_questions(file), file, "test", limit)
        sections.append({"data": file, "examples": len(questions), **model.measure(questions)})
        protocols.append(protocol)

    examples = sum(section["examples"] for section in sections)
    result = Result(
        task="multiple_choice",
        protocol={
            **{key: "; ".join(p[key] for p in protocols if p[key]) or None for key in protocols[0]},
            "rule": "the head's highest logit",
            "max_length": model.task.config.encoder.max_length,
        },
        examples=examples,
        metrics={
            name: sum(section[name] * section["examples"] for section in sections) / examples
            for name in ("accuracy", "loss")
        },
    )
    if len(sections) > 1:
        result["sections"] = sections
    return result


def storycloze(model: Chooser, data: str = "storycloze", limit: int | None = None) -> Result:
    return multiple_choice(model, data, limit) | {"task": "storycloze"}


def race(model: Chooser, data: str = "race", limit: int | None = None) -> Result:
    return multiple_choice(model, data, limit) | {"task": "race"}
