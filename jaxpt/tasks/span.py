"""The span of a passage that answers a question.

    loss = - (log P(start | question, window) + log P(end | question, window)) / 2

A window that lacks the answer points at its first position instead. Devlin, Chang, Lee and
Toutanova (2019), "BERT", section 4.2.
"""

import collections
import dataclasses
import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from scipy.special import log_softmax

from jaxpt.data import catalogue
from jaxpt.data.labelled import SpanQuestion, read_squad
from jaxpt.encoder import LinearHead, Tokens, Window, gathered, windows
from jaxpt.layers.basic import Keys, Linear, dropout, fold, log_probabilities, normal_param
from jaxpt.method import Batch, Term
from jaxpt.models import Result
from jaxpt.tasks.base import Metrics, Task, TaskModel, own_data, read_all, sample_of
from jaxpt.tasks.batches import Example
from jaxpt.tasks.config import FROZEN, task_config
from jaxpt.tasks.configs import SpanConfig
from jaxpt.tasks.heads import Convolutions, Features, LinearOutput, TaskNetwork
from jaxpt.utils.console import notice

OTHER, QUESTION, PASSAGE, ECHO = range(
    4
)  # `span.roles`; an echo is a passage's unit that was asked
_DISTANCES = (1, 2, 4, 8)


class LinearSpanHead(nnx.Module):
    def __init__(self, dim: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        self.output = LinearOutput(dim, 2, settings.dropout, rngs)

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        return self.output(features.states, keys)


class DeepSpanHead(nnx.Module):
    """The inputs of DrQA (Chen, Fisch, Weston and Bordes, 2017), with convolutions for its LSTMs.

    A unit of the passage learns whether the question has it too, what it attends to there, and what
    the question as a whole asks for. A frozen encoder may have read the two apart.
    """

    def __init__(self, dim: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        hidden, rate = settings.dim, settings.dropout
        self.read = Linear((dim, hidden), (None, None), dim**-0.5, rngs)
        self.roles = normal_param(rngs, (ECHO + 1, hidden), 1.0, (None, None))
        self.phrases = Convolutions(hidden, (1,), rate, rngs)
        self.focus = Linear((hidden, 1), (None, None), hidden**-0.5, rngs)
        self.compare = Linear((4 * hidden, hidden), (None, None), (4 * hidden) ** -0.5, rngs)
        self.context = Convolutions(hidden, _DISTANCES, rate, rngs)
        self.output = LinearOutput(hidden, 2, rate, rngs)
        self.dropout_rate = rate

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        roles = features.inputs["span.roles"]
        words = self.read(dropout(features.states, self.dropout_rate, fold(keys, 0)))
        x = words + self.roles[...][roles].astype(words.dtype)
        x = jax.nn.standardize(self.phrases(x, roles != OTHER, fold(keys, 1)))

        def from_question(scores: jax.Array) -> jax.Array:
            return jax.nn.softmax(jnp.where(roles[:, None] == QUESTION, scores, -1e4)) @ x

        aligned = from_question(words @ words.mT * words.shape[-1] ** -0.5)
        asked = from_question(self.focus(x).mT)
        x = self.compare(jnp.concatenate([x, aligned, x * aligned, x * asked], -1))
        x = self.context(x, roles >= PASSAGE, fold(keys, 2))
        return self.output(x, fold(keys, 3))


_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def _f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    shared = (collections.Counter(truth) & collections.Counter(predicted)).total()
    return shared and 2 * shared / (len(truth) + len(predicted))


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Means over questions. A prediction is scored by whichever of its answers suits it best."""
    exact = f1 = 0.0
    for answers, prediction in zip(truth, predicted, strict=True):
        right, words = [_words(answer) for answer in answers], _words(prediction)
        exact += words in right
        f1 += max(_f1(answer, words) for answer in right)
    return {"exact_match": exact / len(truth), "f1": f1 / len(truth)}


_HIDDEN = -1e4  # the logit of a position that cannot be chosen


class Reading(NamedTuple):
    """A question with its passage, tokenised and cut into windows."""

    question: SpanQuestion
    passage: Tokens
    windows: list[Window]

    def targets(self) -> list[tuple[int, int]]:
        """Per window, the positions of the answer's first and last units."""
        start, stop = self.question.answer_span()
        spans = self.passage.spans
        units = np.flatnonzero((spans[:, 1] > start) & (spans[:, 0] < stop)).tolist()
        return [
            (units[0] + window.offset, units[-1] + window.offset)
            if units and units[0] in window.seen and units[-1] in window.seen
            else (0, 0)
            for window in self.windows
        ]


class Span(Task[SpanQuestion]):
    name = "span"
    config_class = SpanConfig
    frozen_defaults = FROZEN | {"head.dropout": 0.1}

    @classmethod
    def default_config(cls) -> ConfigDict:
        return task_config("span")

    @classmethod
    def imported(cls, head: LinearHead) -> tuple[ConfigDict, dict[str, Any]]:
        return task_config("span"), {}

    @classmethod
    def read(cls, config: ConfigDict, source: Any) -> list[SpanQuestion]:
        return read_all(source, lambda file: read_squad(catalogue.locate(file)))

    @classmethod
    def stand_in_records(cls, config: ConfigDict) -> list[SpanQuestion]:
        return [SpanQuestion(0, "Who?", "Ann did.", ("Ann",), 0, "a stand-in")]

    def check_records(self, records: Sequence[SpanQuestion]) -> None:
        for question in records:
            question.answer_span()

    @property
    def stride(self) -> int:
        return self.config.data.stride or self.config.encoder.max_length // 3

    def readings(self, records: Sequence[SpanQuestion]) -> Iterator[Reading]:
        data, max_length = self.config.data, self.config.encoder.max_length
        stride, cut = self.stride, []
        for text, group in itertools.groupby(records, lambda question: question.passage):
            questions = list(group)
            passage, *asked = self.encoder_method.tokenize_texts(
                [text, *(q.text for q in questions)]
            )
            spelt = _spelt(text, passage)
            for question, units in zip(questions, asked, strict=True):
                kept = units[: data.max_question_length]
                parts = windows(self.encoder_method, passage, max_length, stride=stride, after=kept)
                if parts[0].before < len(units):
                    cut.append(question.place)
                words = set(_spelt(question.text, units))
                roles = [ECHO if unit in words else PASSAGE for unit in spelt]
                yield Reading(question, passage, [_cast(window, roles) for window in parts])
        if cut:
            notice(
                f"Truncated {len(cut):,} of {len(records):,} questions (data.max_question_length, "
                f"encoder.max_length). The first is at {cut[0]}."
            )

    def encode(self, records: Sequence[SpanQuestion]) -> list[Example]:
        examples, lost = [], []
        for reading in gathered(self.readings(records), len(records)):
            targets = reading.targets()
            if set(targets) == {(0, 0)}:
                lost.append(reading.question.place)
            for window, (start, end) in zip(reading.windows, targets, strict=True):
                examples.append(Example((window.packed,), {"start": start, "end": end}))
        if lost:
            notice(
                f"{len(lost):,} of {len(records):,} answers fit in no window; raise "
                f"encoder.max_length or lower data.stride. The first is at {lost[0]}."
            )
        return examples

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        kind = LinearSpanHead if self.config.head.kind == "linear" else DeepSpanHead
        return kind(self.encoder_method.state_dim, self.config.head, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        possible = _possible(batch["inputs"]["span.roles"])  # (examples, 1, positions)
        logits = jnp.where(possible, outputs[:, 0].mT, _HIDDEN)  # (examples, 2, positions)
        truth, real = jnp.stack([batch["start"], batch["end"]], 1), batch["real"][:, 0]
        losses, hits = -log_probabilities(logits, truth), logits.argmax(-1) == truth
        return {
            "span": Term(losses.mean(1).sum(where=real), real.sum()),
            "accuracy": Term(hits.all(1).sum(where=real), real.sum(), weight=0),
        }

    def publish(self, model: TaskNetwork) -> "Answerer":
        return Answerer(self, model)


def _spelt(text: str, units: Tokens) -> list[str]:
    return [text[start:stop].strip().lower() for start, stop in units.spans.tolist()]


def _cast(window: Window, passage_roles: Sequence[int]) -> Window:
    """The window, with the role of each position among its arrays."""
    packed, seen = window.packed, window.seen
    roles = np.full(packed.length, OTHER, np.int8)
    roles[packed.starts[0] :][: window.before] = QUESTION
    roles[packed.starts[1] :][: len(seen)] = passage_roles[seen.start : seen.stop]
    packed = dataclasses.replace(packed, arrays={**packed.arrays, "span.roles": roles})
    return dataclasses.replace(window, packed=packed)


def _possible(roles: Any) -> Any:
    return (roles >= PASSAGE) | (np.arange(roles.shape[-1]) == 0)


def best_span(
    parts: Sequence[Window], logits: Sequence[np.ndarray], longest: int
) -> tuple[int, int] | None:
    """The first and last unit with the highest sum of logits. A window must own the first."""
    best, best_score = None, -np.inf
    for window, scores in zip(parts, logits, strict=True):
        if window.owned:
            firsts = np.array(window.owned)[:, None]
            lasts = np.minimum(firsts + np.arange(min(longest, len(window.seen))), window.seen[-1])
            sums = scores[firsts + window.offset, 0] + scores[lasts + window.offset, 1]
            row, column = np.unravel_index(sums.argmax(), sums.shape)
            if sums[row, column] > best_score:
                best, best_score = (firsts[row, 0], lasts[row, column]), sums[row, column]
    return best


class Answerer(TaskModel[SpanQuestion]):
    description = "a model that answers questions"
    task: Span

    def _read(
        self, records: Sequence[SpanQuestion], streamed: bool = False
    ) -> Iterator[tuple[Reading, list[np.ndarray]]]:
        """Per question, the logits (positions, 2) of each window."""
        read, kept = itertools.tee(self.task.readings(records))
        examples = ([Example((w.packed,)) for w in reading.windows] for reading in read)
        for parts, reading in zip(
            self.outputs(examples, len(records), streamed), kept, strict=True
        ):
            pairs = zip(parts, reading.windows, strict=True)
            yield reading, [logits[0, : window.packed.length] for logits, window in pairs]

    def _answer(self, reading: Reading, logits: Sequence[np.ndarray]) -> dict[str, Any]:
        units = best_span(reading.windows, logits, self.task.config.data.max_answer_length)
        spans = reading.passage.spans
        start, stop = (0, 0) if units is None else (spans[units[0], 0], spans[units[1], 1])
        text = reading.question.passage[start:stop]
        start += len(text) - len(text.lstrip())  # a unit may begin with a space
        return {"prediction": text.strip(), "answer_start": int(start)}

    def measure(self, records: Sequence[SpanQuestion]) -> Metrics:
        predicted, losses = [], []
        for reading, logits in self._read(records):
            predicted.append(self._answer(reading, logits)["prediction"])
            for window, scores, ends in zip(
                reading.windows, logits, reading.targets(), strict=True
            ):
                possible = _possible(window.packed.arrays["span.roles"])[:, None]
                losses.append(-log_softmax(np.where(possible, scores, _HIDDEN), 0)[ends, (0, 1)])
        truth = [question.answers for question in records]
        return {**answer_scores(truth, predicted), "loss": float(np.mean(losses))}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        questions = read_squad(catalogue.locate(path), answered=False)
        for reading, logits in self._read(questions, streamed=True):
            question = reading.question
            yield {"id": question.id, "question": question.text, **self._answer(reading, logits)}


def span(model: Answerer, data: str | None = None, limit: int | None = None) -> Result:
    """By default, on the run's `data.valid`."""
    data, config = data or own_data(model, "span"), model.task.config
    questions, protocol = sample_of(
        read_squad(catalogue.locate(data, "valid")), data, "valid", limit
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
