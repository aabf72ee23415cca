"""A tag for each word, from the state of one of its units.

    loss = - mean over words of log P(tag | window around the word)

Devlin, Chang, Lee and Toutanova (2019), "BERT", section 5.3. Under a CRF,

    loss = - mean over sentences of log P(all of its tags | sentence)

Akbik, Blythe and Vollgraf (2018), "Contextual String Embeddings for Sequence Labeling".
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from scipy.special import log_softmax

from jaxpt.core.config import require_range
from jaxpt.core.encoder import LinearHead, split_words
from jaxpt.core.encoding import WordWindow, gathered, in_groups, tokenised, word_windows
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.method import Batch, Term
from jaxpt.core.progress import warn
from jaxpt.data import catalogue
from jaxpt.data.conll import Sentence, read_tagged, read_untagged
from jaxpt.layers import crf
from jaxpt.tasks.base import Task, read_all
from jaxpt.tasks.batches import Example
from jaxpt.tasks.config import FROZEN
from jaxpt.tasks.heads import class_terms
from jaxpt.tasks.model import Metrics, TaskModel
from jaxpt.tasks.network import TaskNetwork
from jaxpt.tasks.tag import scoring
from jaxpt.tasks.tag.chain import SCHEMES, Chain
from jaxpt.tasks.tag.config import tag_config
from jaxpt.tasks.tag.heads import HEADS, head_inputs, word_counts

_SENTENCES_PER_DECODING = 1024


class Tag(Task[Sentence]):
    """The facts are the `labels`, as the training data writes them, and their `scheme`."""

    name = "tag"
    head_kinds = tuple(HEADS)
    frozen_defaults = FROZEN | {"head.kind": "bilstm_crf"}

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        super().check(config)
        require_range(config, "head.word_dropout", at_least=0, below=1)
        if "scheme" in config.head:
            require_choice("head.scheme", config.head.scheme, SCHEMES)

    @functools.cached_property
    def chain(self) -> Chain | None:
        if self.config.head.kind != "bilstm_crf":
            return None
        return Chain(self.facts["labels"], self.facts["scheme"], self.config.head.scheme)

    @classmethod
    def imported(cls, head: LinearHead) -> tuple[ConfigDict, dict[str, Any]]:
        scheme = scoring.scheme_of([[label] for label in head.labels])
        return tag_config(), {"labels": list(head.labels), "scheme": scheme}

    @classmethod
    def read(cls, config: ConfigDict, source: Any) -> list[Sentence]:
        columns = config.data.word_column, config.data.tag_column
        return read_all(source, lambda file: read_tagged(catalogue.locate(file), *columns))

    @classmethod
    def stand_in_records(cls, config: ConfigDict) -> list[Sentence]:
        return [Sentence(("Ann", "Lee", "did"), ("B-PER", "I-PER", "O"), "a stand-in", (1, 2, 3))]

    @classmethod
    def describe(cls, config: ConfigDict, records: Sequence[Sentence]) -> dict[str, Any]:
        labels = sorted({tag for sentence in records for tag in sentence.tags})
        if len(labels) < 2:
            raise UserError(
                f"Every word of {config.data.train} has the tag {labels[0]!r}. Give words of two "
                "kinds or more, or name another column in data.tag_column."
            )
        _require_one_kind(records, labels)
        return {"labels": labels, "scheme": scoring.scheme_of([one.tags for one in records])}

    @classmethod
    def main_metric(cls, facts: Mapping[str, Any]) -> str:
        return "f1" if facts["scheme"] else "accuracy"

    def check_records(self, records: Sequence[Sentence]) -> None:
        """A few tags that the model lacks count against it; many mean that the column is wrong."""
        labels, has_spans = self.facts["labels"], self.facts["scheme"] is not None

        def kind(tag: str) -> str:
            return tag[2:] if has_spans and scoring.mark_spans([tag]) else f" {tag}"

        kinds, tags = set(map(kind, labels)), {tag for one in records for tag in one.tags}
        unknown = {tag for tag in tags if kind(tag) not in kinds}
        if not unknown:
            return
        misfits = {tag for tag in unknown if has_spans and not scoring.mark_spans([tag])}
        sentence, word = _first(records, misfits or unknown)
        problem = f"{sentence.place(word)}: the model has no tag {sentence.tags[word]!r}."
        if misfits or unknown >= tags - {"O", "."}:
            raise UserError(
                f"{problem} Its tags are {', '.join(labels)}. Correct the line, or name another "
                "column in data.tag_column (for eval, --tag-column)."
            )
        warn(f"{problem} Words with it, or {len(unknown) - 1} other such tag(s), count as errors.")

    def windows(self, records: Sequence[Sentence]) -> Iterator[list[WordWindow]]:
        """The windows of each sentence."""
        texts, max_length = [one.words for one in records], self.config.encoder.max_length
        for words, units in zip(texts, tokenised(self.featurizer, texts), strict=True):
            found = word_windows(self.featurizer, units, max_length)
            yield [_with_head_inputs(window, words) for window in found]

    def encode(self, records: Sequence[Sentence]) -> list[Example]:
        outputs = {label: index for index, label in enumerate(self.facts["labels"])}

        def example(sentence: Sentence, window: WordWindow) -> Example:
            seen = sentence.tags[window.seen]
            path = self.chain.path(seen) if self.chain else [outputs[tag] for tag in seen]
            tags = np.array(path, np.int32)
            owned = np.zeros(len(tags), bool)
            owned[window.owned] = True
            return Example((window.packed,), {"tags": tags, "owned": owned})

        pairs = zip(records, self.windows(records), strict=True)
        examples = ([example(one, window) for window in windows] for one, windows in pairs)
        return list(itertools.chain.from_iterable(gathered(examples, len(records))))

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        outputs = len(self.chain.states if self.chain else self.facts["labels"])
        return HEADS[self.config.head.kind](self.featurizer.dim, outputs, self.config.head, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        if self.chain is None:
            return class_terms(outputs[:, 0], batch["tags"], batch["owned"])
        transitions = self.chain.constrained(model.head.transitions[...])
        words, real = word_counts(batch["inputs"])[:, 0], batch["real"][:, 0]
        losses = -crf.log_likelihoods(outputs[:, 0], transitions, words, batch["tags"])
        return {"tags": Term(losses.sum(where=real), real.sum())}

    def publish(self, model: TaskNetwork) -> "Tagger":
        return Tagger(self, model)


def _with_head_inputs(window: WordWindow, words: Sequence[str]) -> WordWindow:
    arrays = {**window.packed.arrays, **head_inputs(words[window.seen], window.positions)}
    return window._replace(packed=dataclasses.replace(window.packed, arrays=arrays))


def _first(records: Sequence[Sentence], tags: set[str]) -> tuple[Sentence, int]:
    return next((one, i) for one in records for i, tag in enumerate(one.tags) if tag in tags)


def _require_one_kind(records: Sequence[Sentence], labels: Sequence[str]) -> None:
    """One mistyped tag, such as 0 for O, would otherwise switch span scores off."""
    misfits = {label for label in labels if not scoring.mark_spans([label])}
    if misfits and len(misfits) < sum("-" in label for label in set(labels) - misfits):
        sentence, word = _first(records, misfits)
        raise UserError(
            f"{sentence.place(word)}: the other tags mark spans, and {sentence.tags[word]!r} does "
            "not. Write the letter O, or a type after B-, I-, E- or S-."
        )


class Tagger(TaskModel[Sentence]):
    description = "a tagger"
    task: Tag

    def tag(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """The tag of each word of each sentence."""
        records = [Sentence(tuple(words), (), "", ()) for words in split_words(sentences)]
        return list(self._tags(records))

    def _tags(self, records: Sequence[Sentence]) -> Iterator[list[str]]:
        for logits in in_groups(self._logits(records, streamed=True), _SENTENCES_PER_DECODING):
            yield from self._decode(logits, [()] * len(logits))[0]

    def _logits(self, records: Sequence[Sentence], streamed: bool = False) -> Iterator[np.ndarray]:
        """Per sentence, (words, outputs)."""
        read, kept = itertools.tee(self.task.windows(records))
        examples = ([Example((window.packed,)) for window in windows] for windows in read)
        for parts, windows in zip(
            self.outputs(examples, len(records), streamed), kept, strict=True
        ):
            yield np.concatenate([x[0, w.owned] for x, w in zip(parts, windows, strict=True)])

    def _decode(
        self, logits: Sequence[np.ndarray], truth: Sequence[scoring.Tags]
    ) -> tuple[list[list[str]], list[float]]:
        """The best tags, and the losses of as much of the truth as the model has tags for."""
        labels = self.task.facts["labels"]
        if chain := self.task.chain:
            return chain.decode(logits, self.module.head.transitions[...], truth)
        outputs = {label: index for index, label in enumerate(labels)}
        losses = [
            -word[outputs[tag]]
            for words, tags in zip(logits, truth, strict=True)
            for word, tag in zip(log_softmax(words, axis=-1), tags, strict=False)
            if tag in outputs
        ]
        return [[labels[i] for i in words.argmax(-1)] for words in logits], losses

    def measure(self, records: Sequence[Sentence]) -> Metrics:
        return self.report(records)[0]

    def report(self, records: Sequence[Sentence]) -> tuple[Metrics, list[dict[str, Any]]]:
        """The metrics and, where the tags mark spans, a row of them for each type."""
        truth: Sequence[scoring.Tags] = [sentence.tags for sentence in records]
        scheme = self.task.facts["scheme"]
        if scheme and scoring.scheme_of(truth) != scheme:  # as the model writes them
            truth = [scoring.in_scheme(tags, scheme) for tags in truth]
        predicted, losses = self._decode(list(self._logits(records)), truth)
        metrics, rows = scoring.span_scores(truth, predicted) if scheme else ({}, [])
        loss = float(np.mean(losses)) if losses else None
        return {**metrics, "accuracy": scoring.accuracy(truth, predicted), "loss": loss}, rows

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        labels = self.task.facts["labels"]
        records = read_untagged(catalogue.locate(path), self.task.config.data.word_column, labels)
        for sentence, tags in zip(records, self._tags(records), strict=True):
            record: dict[str, Any] = {"words": list(sentence.words), "prediction": tags}
            if self.task.facts["scheme"]:
                record["spans"] = [
                    {**span._asdict(), "text": " ".join(sentence.words[span.start : span.stop])}
                    for span in scoring.spans_of(tags)
                ]
            yield record
