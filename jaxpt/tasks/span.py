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
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from jaxpt.data import catalogue
from jaxpt.data.squad import SpanQuestion, read_squad
from jaxpt.encoder import Tokens, Window, windows
from jaxpt.layers.basic import Keys, dropout, fold, log_probabilities, normal_param
from jaxpt.method import Batch, Term
from jaxpt.models import Result
from jaxpt.tasks.base import Metrics, Task, TaskModel
from jaxpt.tasks.batches import Example
from jaxpt.tasks.configs import SpanConfig, SpanHead
from jaxpt.tasks.heads import Convolutions, Features, LinearOutput, TaskNetwork, dense
from jaxpt.utils.console import notice

# The values of `span.roles`. An echo is a token of the passage that the question has too.
OTHER, QUESTION, PASSAGE, ECHO = range(4)
_MASKED = -1e4  # the logit of a position that cannot be chosen
_DISTANCES = (1, 2, 4, 8)
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


class LinearSpanHead(nnx.Module):
    def __init__(self, dim: int, settings: SpanHead, rngs: nnx.Rngs) -> None:
        self.output = LinearOutput(dim, 2, settings.dropout, rngs)

    def __call__(self, features: Features, keys: Keys) -> jax.Array:
        return self.output(features.states, keys)


class DeepSpanHead(nnx.Module):
    """The inputs of DrQA (Chen, Fisch, Weston and Bordes, 2017), with convolutions for its LSTMs.

    A token of the passage learns whether the question has it too, what it attends to there, and
    what the question as a whole asks for. A frozen encoder may have read the two apart.
    """

    def __init__(self, dim: int, settings: SpanHead, rngs: nnx.Rngs) -> None:
        hidden, rate = settings.dim, settings.dropout
        self.read = dense(dim, hidden, rngs)
        self.roles = normal_param(rngs, (ECHO + 1, hidden), 1.0, (None, None))
        self.phrases = Convolutions(hidden, (1,), rate, rngs)
        self.focus = dense(hidden, 1, rngs)
        self.compare = dense(4 * hidden, hidden, rngs)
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


class Reading(NamedTuple):
    """A question with its passage, tokenised and cut into windows."""

    question: SpanQuestion
    passage: Tokens
    windows: list[Window]

    def targets(self) -> list[tuple[int, int]]:
        """Per window, the positions of the answer's first and last tokens."""
        start, stop = self.question.answer_span()
        spans = self.passage.spans
        tokens = np.flatnonzero((spans[:, 1] > start) & (spans[:, 0] < stop)).tolist()
        return [
            (tokens[0] + window.offset, tokens[-1] + window.offset)
            if tokens and tokens[0] in window.seen and tokens[-1] in window.seen
            else (0, 0)
            for window in self.windows
        ]


class Span(Task[SpanConfig, SpanQuestion]):
    name = "span"
    config_class = SpanConfig
    scored_split = "valid"

    @classmethod
    def read(cls, config: SpanConfig, file: str) -> Iterable[SpanQuestion]:
        return read_squad(catalogue.locate(file))

    @classmethod
    def texts_of(cls, record: SpanQuestion) -> list[str]:
        return [record.text, record.passage]

    @classmethod
    def passages_of(cls, record: SpanQuestion) -> list[str]:
        return [record.passage]

    @classmethod
    def dummy_records(cls, config: SpanConfig) -> list[SpanQuestion]:
        return [SpanQuestion(0, "Who?", "Ann did.", ("Ann",), 0, "a dummy")]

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
            passage_texts = _token_texts(text, passage)
            for question, tokens in zip(questions, asked, strict=True):
                kept = tokens[: data.max_question_length]
                parts = windows(self.encoder_method, passage, max_length, stride=stride, after=kept)
                if parts[0].before < len(tokens):
                    cut.append(question.place)
                words = set(_token_texts(question.text, tokens))
                roles = [ECHO if token in words else PASSAGE for token in passage_texts]
                yield Reading(question, passage, [_with_roles(window, roles) for window in parts])
        if cut:
            notice(
                f"Truncated {len(cut):,} of {len(records):,} questions (data.max_question_length, "
                f"encoder.max_length). The first is at {cut[0]}."
            )

    def encode(self, records: Sequence[SpanQuestion]) -> Iterator[Example]:
        lost = []
        for reading in self.readings(records):
            targets = reading.targets()
            if set(targets) == {(0, 0)}:
                lost.append(reading.question.place)
            for window, (start, end) in zip(reading.windows, targets, strict=True):
                yield Example((window.packed,), {"start": start, "end": end})
        if lost:
            notice(
                f"{len(lost):,} of {len(records):,} answers fit in no window; raise "
                f"encoder.max_length or lower data.stride. The first is at {lost[0]}."
            )

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        kind = LinearSpanHead if self.config.head.kind == "linear" else DeepSpanHead
        return kind(self.encoder_method.state_dim, self.config.head, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        possible = _possible(batch["inputs"]["span.roles"])  # (examples, 1, positions)
        logits = jnp.where(possible, outputs[:, 0].mT, _MASKED)  # (examples, 2, positions)
        truth, real = jnp.stack([batch["start"], batch["end"]], 1), batch["real"][:, 0]
        losses, hits = -log_probabilities(logits, truth), logits.argmax(-1) == truth
        return {
            "span": Term(losses.mean(1).sum(where=real), real.sum()),
            "accuracy": Term(hits.all(1).sum(where=real), real.sum(), weight=0),
        }

    def publish(self, model: TaskNetwork) -> "Answerer":
        return Answerer(self, model)


def _token_texts(text: str, tokens: Tokens) -> list[str]:
    return [text[start:stop].strip().lower() for start, stop in tokens.spans.tolist()]


def _with_roles(window: Window, passage_roles: Sequence[int]) -> Window:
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
    """The first and last token with the highest sum of logits. A window must own the first."""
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
        tokens = best_span(reading.windows, logits, self.task.config.data.max_answer_length)
        spans = reading.passage.spans
        start, stop = (0, 0) if tokens is None else (spans[tokens[0], 0], spans[tokens[1], 1])
        text = reading.question.passage[start:stop]
        start += len(text) - len(text.lstrip())  # a token may begin with a space
        return {"prediction": text.strip(), "answer_start": int(start)}

    def measure(self, records: Sequence[SpanQuestion]) -> Metrics:
        predicted, losses = [], []
        for reading, logits in self._read(records):
            predicted.append(self._answer(reading, logits)["prediction"])
            for window, scores, ends in zip(
                reading.windows, logits, reading.targets(), strict=True
            ):
                possible = _possible(window.packed.arrays["span.roles"])[:, None]
                losses.append(-log_softmax(np.where(possible, scores, _MASKED), 0)[ends, (0, 1)])
        truth = [question.answers for question in records]
        return {**answer_scores(truth, predicted), "loss": float(np.mean(losses))}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        questions = read_squad(catalogue.locate(path), answered=False)
        for reading, logits in self._read(questions, streamed=True):
            question = reading.question
            yield {"id": question.id, "question": question.text, **self._answer(reading, logits)}


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def _f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    shared = (collections.Counter(truth) & collections.Counter(predicted)).total()
    return shared and 2 * shared / (len(truth) + len(predicted))


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """SQuAD's exact match and F1. Each prediction is scored by the answer that suits it best."""
    exact = f1 = 0.0
    for answers, prediction in zip(truth, predicted, strict=True):
        right, words = [_words(answer) for answer in answers], _words(prediction)
        exact += words in right
        f1 += max(_f1(answer, words) for answer in right)
    return {"exact_match": exact / len(truth), "f1": f1 / len(truth)}


def span(model: Answerer, data: str | None = None, limit: int | None = None) -> Result:
    """By default, on the run's validation rows."""
    config = model.task.config
    questions, protocol = model.sample(data, limit)
    model.task.check_records(questions)
    protocol |= {
        "answers": "the best of each question's, without case, punctuation or articles",
        "stride": model.task.stride,
        "max_question_length": config.data.max_question_length,
        "max_answer_length": config.data.max_answer_length,
    }
    metrics = model.measure(questions)
    return Result(task="span", protocol=protocol, examples=len(questions), metrics=metrics)


def squad(model: Answerer, data: str = "squad", limit: int | None = None) -> Result:
    """The development set of SQuAD 1.1."""
    return span(model, data, limit) | {"task": "squad"}
