"""One of several choices. Each is read as a pair with the context, and gets one logit.

    loss = - log softmax(logits over the choices)[the right one]

Radford, Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
Pre-Training", section 3.3.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from jaxpt.data.corpus import files_of
from jaxpt.data.labelled import Question, choices_of, read_questions, set_name
from jaxpt.encoder import gathered
from jaxpt.method import Batch, Term
from jaxpt.models import Result
from jaxpt.tasks.base import Metrics, Task, TaskModel, own_data, read_all, sample_of
from jaxpt.tasks.batches import Example
from jaxpt.tasks.configs import MultipleChoiceConfig
from jaxpt.tasks.heads import TaskNetwork, class_terms, text_head

_BLANK = re.compile(r"(?<!\w)_+(?!\w)")
# What a set's name stands for when it comes without a split.
_TEST_SETS = {"storycloze": ["storycloze:test"], "race": ["race:test-middle", "race:test-high"]}


def _statement(question: str, choice: str) -> str:
    """The question with the choice in its blank, or else after it."""
    filled, blanks = _BLANK.subn(lambda _: choice, question, count=1)
    return filled if blanks else f"{question} {choice}".strip()


class MultipleChoice(Task[MultipleChoiceConfig, Question]):
    name = "multiple_choice"
    config_class = MultipleChoiceConfig
    linear_reads_pooled = True

    @classmethod
    def read(cls, config: MultipleChoiceConfig, source: Any) -> list[Question]:
        return read_all(source, read_questions)

    @classmethod
    def dummy_records(cls, config: MultipleChoiceConfig) -> list[Question]:
        return [Question("a dummy", "A text.", "Which?", ("a", "b", "c", "d"), 0)]

    def examples(self, records: Sequence[Question]) -> Iterator[Example]:
        pairs = [(one.context, _statement(one.question, c)) for one in records for c in one.choices]
        packed = self.truncated(pairs, [one.place for one in records for _ in one.choices])
        owners = (index for index, one in enumerate(records) for _ in one.choices)
        for index, own in itertools.groupby(zip(owners, packed, strict=True), lambda pair: pair[0]):
            yield Example(tuple(choice for _, choice in own), {"answer": records[index].answer})

    def encode(self, records: Sequence[Question]) -> list[Example]:
        return gathered(self.examples(records), len(records))

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        return text_head(self.encoder_method, 2, 1, self.config.head, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        logits = jnp.where(batch["real"], outputs[..., 0], -1e9)
        return class_terms(logits, batch["answer"], batch["real"][:, 0])

    def publish(self, model: TaskNetwork) -> "Chooser":
        return Chooser(self, model)


class Chooser(TaskModel[Question]):
    description = "a multiple-choice model"
    task: MultipleChoice

    def predict(self, questions: Sequence[tuple[str, Sequence[str]]]) -> list[dict[str, Any]]:
        """Per (context, choices): the index as `prediction`, the `choice`, and `probabilities`."""
        records = [
            Question(f"question {n}", context, "", choices_of(f"question {n}", choices), None)
            for n, (context, choices) in enumerate(questions)
        ]
        return list(self._predictions(records))

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        return self._predictions(read_questions(path, answered=False))

    def _predictions(self, records: Sequence[Question]) -> Iterator[dict[str, Any]]:
        every = self._log_probabilities(records, streamed=True)
        for record, scores in zip(records, every, strict=True):
            best = int(scores.argmax())
            choice, probabilities = record.choices[best], np.exp(scores).tolist()
            yield {"prediction": best, "choice": choice, "probabilities": probabilities}

    def _log_probabilities(
        self, records: Sequence[Question], streamed: bool = False
    ) -> Iterator[np.ndarray]:
        examples = ([example] for example in self.task.examples(records))
        for (logits,) in self.outputs(examples, len(records), streamed):
            yield log_softmax(logits[:, 0].astype(np.float64))

    def measure(self, records: Sequence[Question]) -> Metrics:
        scored = list(zip(self._log_probabilities(records), records, strict=True))
        return {
            "accuracy": float(np.mean([scores.argmax() == one.answer for scores, one in scored])),
            "loss": float(np.mean([-scores[one.answer] for scores, one in scored])),
        }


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
