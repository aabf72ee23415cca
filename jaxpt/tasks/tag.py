"""A tag for each word, from the state of one of its tokens.

    loss = - mean over words of log P(tag | window around the word)

Devlin, Chang, Lee and Toutanova (2019), "BERT", section 5.3. Under a CRF,

    loss = - mean over sentences of log P(all of its tags | sentence)

Akbik, Blythe and Vollgraf (2018), "Contextual String Embeddings for Sequence Labeling".
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from jaxpt.data import catalogue
from jaxpt.data.conll import Sentence, in_documents, read_tagged, read_untagged
from jaxpt.data.tag_schemes import (
    Tags,
    are_span_tags,
    in_scheme,
    scheme_of,
    span_scores,
    spans_of,
    type_suffix,
)
from jaxpt.encoder import (
    BaseEncoderMethod,
    LinearHead,
    WordWindow,
    room,
    split_words,
    tokenised,
    word_windows,
)
from jaxpt.layers import crf
from jaxpt.method import Assets, Batch, Term
from jaxpt.models import Result
from jaxpt.sharding import constrain
from jaxpt.tasks.base import Facts, Metrics, Task, TaskModel
from jaxpt.tasks.batches import Example
from jaxpt.tasks.configs import TagConfig, TagHead, TaskConfig
from jaxpt.tasks.heads import TaskNetwork, class_terms, input_dim
from jaxpt.tasks.tag_heads import HEADS, head_inputs, word_counts
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.padding import padded
from jaxpt.utils.spool import in_groups, spooled

_SENTENCES_PER_DECODING = 1024
_VITERBI_ROWS, _VITERBI_MIN_LENGTH = 32, 32


class Tag(Task[TagConfig, Sentence]):
    """The facts are the `labels`, as the training data writes them, and their `scheme`."""

    name = "tag"
    config_class = TagConfig

    @functools.cached_property
    def chain(self) -> "Chain | None":
        if self.config.head.kind != "bilstm_crf":
            return None
        return Chain(self.facts["labels"], self.facts["scheme"], self.config.head.scheme)

    @classmethod
    def describe_imported(cls, config: TagConfig, head: LinearHead) -> tuple[TagConfig, Facts]:
        scheme = scheme_of([[label] for label in head.labels])
        config = config.replace({"data.document_context": head.document_context})
        return config, {"labels": list(head.labels), "scheme": scheme}

    @classmethod
    def read(cls, config: TagConfig, file: str) -> Iterable[Sentence]:
        data, path = config.data, catalogue.locate(file)
        sentences = read_tagged(path, data.word_column, data.tag_column, data.tag_names)
        return in_documents(sentences, path) if data.document_context else sentences

    @classmethod
    def texts_of(cls, record: Sentence) -> list[Sequence[str]]:
        return [record.words]

    @classmethod
    def passages_of(cls, record: Sentence) -> list[str]:
        """A document is held out whole."""
        return [] if record.document is None else [f"{record.file} {record.document}"]

    @classmethod
    def sampling_order(
        cls, config: TagConfig, records: Sequence[Sentence], order: np.ndarray
    ) -> np.ndarray:
        """Whole documents, each at the turn of its first sentence, so that context is kept."""
        if not config.data.document_context:
            return order
        firsts: dict[object, int] = {}
        leaders = [firsts.setdefault(_document_of(one) or at, at) for at, one in enumerate(records)]
        return np.argsort(np.argsort(order)[leaders], kind="stable")

    @classmethod
    def count_examples(
        cls, config: TagConfig, records: Sequence[Sentence], method: BaseEncoderMethod
    ) -> int:
        if not config.data.document_context:
            return len(records)
        return sum(1 for _ in _rows(records, method, config.encoder.max_length))

    @classmethod
    def dummy_records(cls, config: TagConfig) -> list[Sentence]:
        words, tags = ("Ann", "Lee", "did"), ("B-PER", "I-PER", "O")
        return [Sentence(words, tags, "a dummy", (1, 2, 3), document=0)]

    @classmethod
    def describe(cls, config: TagConfig, records: Sequence[Sentence]) -> tuple[TagConfig, Facts]:
        labels = sorted({tag for sentence in records for tag in sentence.tags})
        if len(labels) < 2:
            raise UserError(
                f"Every word of {config.data.train} has the tag {labels[0]!r}. Give words of two "
                "kinds or more, or name another column in data.tag_column."
            )
        _require_one_kind(records, labels)
        if config.data.document_context and not _count_documents(records):
            raise UserError(
                f"{config.data.train} does not say where its documents start, which "
                "data.document_context needs. Give a text file with a word a line, and a line "
                "-DOCSTART- (in CoNLL-U, # newdoc) before each document."
            )
        if all(map(str.isdecimal, labels)):
            notice(
                "The tags are numbers, so each is a class of words. If they mark spans, name them "
                "for span F1, as in data.tag_names=[O,B-PER,I-PER]."
            )
        return config, {"labels": labels, "scheme": scheme_of(one.tags for one in records)}

    @classmethod
    def _notice_unread_keys(cls, asked: TaskConfig, head: str, is_stack: bool) -> None:
        super()._notice_unread_keys(asked, head, is_stack)
        if head != "bilstm" and asked["head.layers"] != TagHead().layers:
            notice(f"head.layers has no effect under head.kind={head}.")

    @classmethod
    def main_metric(cls, facts: Facts) -> str:
        return "f1" if facts["scheme"] else "accuracy"

    def check_records(self, records: Sequence[Sentence]) -> None:
        """A few tags that the model lacks count against it; many mean that the column is wrong."""
        labels, scheme = self.facts["labels"], self.facts["scheme"]
        has_spans, kind = scheme not in (None, "IO"), type_suffix if scheme else str
        kinds, tags = set(map(kind, labels)), {tag for one in records for tag in one.tags}
        unknown = {tag for tag in tags if kind(tag) not in kinds}
        if not unknown:
            return
        misfits = {tag for tag in unknown if has_spans and not are_span_tags([tag])}
        sentence, word = _first(records, misfits or unknown)
        problem = f"{sentence.place(word)}: the model has no tag {sentence.tags[word]!r}."
        if all(map(str.isdecimal, tags)) and not any(map(str.isdecimal, labels)):
            raise UserError(
                f"{problem} Its tags are {', '.join(labels)}. Name the file's numbers in their own "
                "order, in data.tag_names (for eval, --tag-names O,B-PER,...)."
            )
        if misfits or unknown >= tags - {"O", "."}:
            raise UserError(
                f"{problem} Its tags are {', '.join(labels)}. Correct the line, or name another "
                "column in data.tag_column (for eval, --tag-column)."
            )
        warn(f"{problem} Words with it, or {len(unknown) - 1} other such tag(s), count as errors.")

    def rows(self, records: Sequence[Sentence]) -> Iterator[list[Sentence]]:
        """The sentences that the encoder reads together. Without documents, each is alone."""
        if not self.config.data.document_context:
            return ([sentence] for sentence in records)
        return _rows(records, self.encoder_method, self.config.encoder.max_length)

    def windows(self, rows: Iterable[list[Sentence]]) -> Iterator[list[WordWindow]]:
        """The windows of each row. It has several only if it is too long for the encoder."""
        texts, read = itertools.tee(_joined(one.words for one in row) for row in rows)
        for words, tokens in zip(texts, tokenised(self.encoder_method, read), strict=True):
            found = word_windows(self.encoder_method, tokens, self.config.encoder.max_length)
            yield [_with_head_inputs(window, words) for window in found]

    def encode(self, records: Sequence[Sentence]) -> Iterator[Example]:
        outputs = {label: index for index, label in enumerate(self.facts["labels"])}

        def path(tags: Tags) -> list[int]:
            return (self.chain.path(tags) or []) if self.chain else [outputs[tag] for tag in tags]

        def example(row: list[Sentence], window: WordWindow) -> Example:
            # Sentence by sentence, so that no span runs on into the next.
            seen, starts = window.seen, itertools.accumulate(map(_word_count, row), initial=0)
            parts = (
                one.tags[max(seen.start - start, 0) : max(seen.stop - start, 0)]
                for one, start in zip(row, starts, strict=False)
            )
            tags = np.array(_joined(map(path, parts)), np.int32)
            owned = np.zeros(len(tags), bool)
            owned[window.owned] = True
            return Example((window.packed,), {"tags": tags, "owned": owned})

        rows, read = itertools.tee(self.rows(records))
        pairs = zip(rows, self.windows(read), strict=True)
        return (example(row, window) for row, windows in pairs for window in windows)

    @classmethod
    def trained_width(cls, config: TagConfig, assets: Assets) -> int:
        is_built_in = cls.build_head is Tag.build_head
        if config.encoder.frozen and config.head.kind.startswith("bilstm") and is_built_in:
            return config.head.dim // 2  # the cells in each direction
        return super().trained_width(config, assets)

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        outputs = len(self.chain.states if self.chain else self.facts["labels"])
        head, dim = self.config.head, input_dim(self.encoder_method, self.config)
        return HEADS[head.kind](dim, outputs, head, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        if self.chain is None:
            return class_terms(outputs[:, 0], batch["tags"], batch["owned"])
        transitions = self.chain.constrained(model.head.transitions[...])
        words, real = word_counts(batch["inputs"])[:, 0], batch["real"][:, 0]
        losses = -crf.log_likelihoods(outputs[:, 0], transitions, words, batch["tags"])
        return {"tags": Term(losses.sum(where=real), real.sum())}

    def publish(self, model: TaskNetwork) -> "Tagger":
        return Tagger(self, model)


def _rows(
    sentences: Sequence[Sentence], method: BaseEncoderMethod, max_length: int
) -> Iterator[list[Sentence]]:
    """Fills each row with consecutive sentences of one document, as many as fit."""
    sizes = map(len, tokenised(method, (one.words for one in sentences)))
    limit = room(method, method.tokenize_texts([["a"]]), max_length)
    row, filled = list[Sentence](), 0
    for sentence, size in zip(sentences, sizes, strict=True):
        document = _document_of(sentence)
        if row and (not document or document != _document_of(row[0]) or filled + size > limit):
            yield row
            row, filled = [], 0
        row.append(sentence)
        filled += size
    if row:
        yield row


def _document_of(sentence: Sentence) -> tuple[str, int] | None:
    return None if sentence.document is None else (sentence.file, sentence.document)


def _count_documents(sentences: Iterable[Sentence]) -> int:
    return len(set(map(_document_of, sentences)) - {None})


def _word_count(sentence: Sentence) -> int:
    return len(sentence.words)


def _joined(parts: Iterable[Sequence[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(parts))


def _with_head_inputs(window: WordWindow, words: Sequence[str]) -> WordWindow:
    arrays = {**window.packed.arrays, **head_inputs(words[window.seen], window.positions)}
    return window._replace(packed=dataclasses.replace(window.packed, arrays=arrays))


def _first(records: Sequence[Sentence], tags: set[str]) -> tuple[Sentence, int]:
    return next((one, i) for one in records for i, tag in enumerate(one.tags) if tag in tags)


def _require_one_kind(records: Sequence[Sentence], labels: Sequence[str]) -> None:
    """One mistyped tag, such as 0 for O, would otherwise switch span scores off."""
    misfits = {label for label in labels if not are_span_tags([label])}
    if misfits and len(misfits) < sum(len(label) > 1 for label in set(labels) - misfits):
        sentence, word = _first(records, misfits)
        raise UserError(
            f"{sentence.place(word)}: the other tags mark spans, and {sentence.tags[word]!r} does "
            "not. Write the letter O, or a type after B-, I-, M-, E- or S-."
        )


class Chain:
    """The states of a CRF, and the transitions that it allows.

    Spans are learned in `scheme`, whose letters are its roles, and are written in the data's own.
    Tags that mark no spans are the states as they stand, and any may follow any.
    """

    def __init__(self, labels: Sequence[str], data_scheme: str | None, scheme: str) -> None:
        self._data_scheme, self._scheme = data_scheme, scheme
        self.states = list(labels)
        self._allowed = np.ones((len(labels) + 1,) * 2, bool)
        if data_scheme:
            types = sorted({type_suffix(label) for label in labels if label != "O"})
            self.states = ["O", *(role + t for t in types for role in scheme.replace("O", ""))]
            ends = [*self.states, "O"]  # the boundary is outside every span
            self._allowed = np.array([[self._may_follow(a, b) for b in ends] for a in ends])
        self._indices = {state: index for index, state in enumerate(self.states)}

    def _may_follow(self, before: str, after: str) -> bool:
        is_open = before[0] in "BI"
        if after[0] in "IE":
            return is_open and before[1:] == after[1:]
        return not is_open or self._scheme == "BIO"

    def constrained(self, transitions: jax.Array) -> jax.Array:
        return jnp.where(self._allowed, transitions, crf.FORBIDDEN)

    def path(self, tags: Tags) -> list[int] | None:
        """None if there is a tag that the model lacks."""
        states = in_scheme(tags, self._scheme) if self._data_scheme else tags
        return [self._indices[s] for s in states] if self._indices.keys() >= set(states) else None

    def tags(self, path: Sequence[int]) -> list[str]:
        states = [self.states[index] for index in path]
        return in_scheme(states, self._data_scheme) if self._data_scheme else states

    def decode(
        self, emissions: Sequence[np.ndarray], transitions: jax.Array, truth: Sequence[Tags]
    ) -> tuple[list[list[str]], list[float]]:
        """Each sentence's best tags, and the losses of those whose true tags the model has."""
        paths, transitions = [self.path(tags) for tags in truth], self.constrained(transitions)
        best: list[list[str]] = [[] for _ in emissions]
        losses = []
        for group, time in _groups([len(words) for words in emissions]):
            scores = np.zeros((_VITERBI_ROWS, time, len(self.states)), np.float32)
            lengths = np.zeros(_VITERBI_ROWS, np.int32)
            for row, index in enumerate(group):
                lengths[row] = len(emissions[index])
                scores[row, : lengths[row]] = emissions[index]
            true = padded([paths[index] or [] for index in group], (_VITERBI_ROWS, time))
            found, likelihoods = jax.device_get(_decoded(scores, transitions, lengths, true))
            for row, index in enumerate(group):
                best[index] = self.tags(found[row, : lengths[row]].tolist())
                if paths[index]:
                    losses.append(-float(likelihoods[row]))
        return best, losses


def _groups(lengths: Sequence[int]) -> Iterator[tuple[list[int], int]]:
    """Batches of indices, each with a padded length. Lengths grow fourfold, to compile little."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    time = _VITERBI_MIN_LENGTH
    for start in range(0, len(order), _VITERBI_ROWS):
        group = order[start : start + _VITERBI_ROWS]
        while time < lengths[group[-1]]:
            time *= 4
        yield group, time


@jax.jit
def _decoded(
    emissions: jax.Array, transitions: jax.Array, lengths: jax.Array, paths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    chain = emissions, transitions, lengths
    return constrain(crf.viterbi(*chain)), constrain(crf.log_likelihoods(*chain, paths))


class Tagger(TaskModel[Sentence]):
    description = "a tagger"
    task: Tag

    def tag(
        self, sentences: Sequence[Sequence[str]], *, one_document: bool = False
    ) -> list[list[str]]:
        """The tag of each word of each sentence.

        A model with `data.document_context` reads the sentences together if `one_document`.
        """
        blank = Sentence((), (), "", (), document=0 if one_document else None)
        records = [dataclasses.replace(blank, words=tuple(one)) for one in split_words(sentences)]
        return list(self._tags(records))

    def linear_head(self) -> LinearHead | None:
        head, in_context = super().linear_head(), self.task.config.data.document_context
        return head and dataclasses.replace(head, document_context=in_context)

    def _tags(self, records: Sequence[Sentence]) -> Iterator[list[str]]:
        for logits in in_groups(self._logits(records, streamed=True), _SENTENCES_PER_DECODING):
            yield from self._decode(logits, [()] * len(logits))[0]

    def _logits(self, records: Sequence[Sentence], streamed: bool = False) -> Iterator[np.ndarray]:
        """Per sentence, (words, outputs)."""
        task = self.task
        count = sum(1 for _ in task.rows(records))
        rows, unread = itertools.tee(task.rows(records))
        read, kept = itertools.tee(task.windows(unread))
        examples = ([Example((window.packed,)) for window in windows] for windows in read)
        outputs = self.outputs(examples, count, streamed)
        for parts, windows, row in zip(outputs, kept, rows, strict=True):
            words = np.concatenate([x[0, w.owned] for x, w in zip(parts, windows, strict=True)])
            yield from np.split(words, np.cumsum([len(one.words) for one in row])[:-1])

    def _decode(
        self, logits: Sequence[np.ndarray], truth: Sequence[Tags]
    ) -> tuple[list[list[str]], list[float]]:
        """The best tags, and the losses of as much of the truth as the model has tags for."""
        labels = self.labels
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
        given: Sequence[Tags] = [sentence.tags for sentence in records]
        truth, scheme = given, self.task.facts["scheme"]
        if scheme and scheme_of(given) != scheme:  # as the model writes them
            truth = [in_scheme(tags, scheme) for tags in given]
        predicted, losses = self._decode(list(self._logits(records)), truth)
        metrics, rows = span_scores(given, predicted) if scheme else ({}, [])
        loss = float(np.mean(losses)) if losses else None
        return {**metrics, "accuracy": accuracy(truth, predicted), "loss": loss}, rows

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        keys, file = self.task.config.data, catalogue.locate(path)
        sentences = read_untagged(file, keys.word_column, self.labels)
        records = spooled(in_documents(sentences, file) if keys.document_context else sentences)
        for sentence, tags in zip(records, self._tags(records), strict=True):
            record: dict[str, Any] = {"words": list(sentence.words), "prediction": tags}
            if self.task.facts["scheme"]:
                record["spans"] = [
                    {**span._asdict(), "text": sentence.phrase(span.start, span.stop)}
                    for span in spans_of(tags)
                ]
            yield record


def accuracy(truth: Sequence[Tags], predicted: Sequence[Tags]) -> float:
    pairs = zip(truth, predicted, strict=True)
    hits = sum(a == b for pair in pairs for a, b in zip(*pair, strict=True))
    return hits / sum(map(len, truth))


# Evaluations.


def tag(
    model: Tagger,
    data: str | None = None,
    limit: int | None = None,
    word_column: str | None = None,
    tag_column: str | None = None,
    tag_names: tuple | None = None,
) -> Result:
    """By default, on the run's validation rows, and with its columns."""
    keys = model.task.config.data
    columns = {
        "word_column": word_column or keys.word_column,
        "tag_column": tag_column or keys.tag_column,
        "tag_names": tuple(map(str, tag_names or keys.tag_names or ())) or None,
    }
    sentences, protocol = model.sample(data, limit, **columns)
    model.task.check_records(sentences)
    metrics, types = model.report(sentences)
    protocol |= {
        **columns,
        "words": sum(len(sentence.words) for sentence in sentences),
        "documents": _count_documents(sentences) or None,  # that were read as context
        "spans": "exact type and ends, as in conlleval" if "f1" in metrics else None,
        "scheme": model.task.facts["scheme"],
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
