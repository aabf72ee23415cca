"""An ELMo that was trained here, and so has its softmax, as a `LanguageModel` that only scores."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.core.buckets import bucket
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import LanguageModel, as_list
from jaxpt.core.mesh import constrain
from jaxpt.core.progress import progress
from jaxpt.layers.basic import log_probabilities
from jaxpt.layers.character_cnn import CharacterCnn
from jaxpt.layers.lstm import LSTMState
from jaxpt.layers.sampled_softmax import SampledSoftmax
from jaxpt.methods.elmo.model import ElmoModel
from jaxpt.methods.elmo.network import ElmoNetwork, LstmStack
from jaxpt.methods.elmo.words import BACKWARD, FORWARD, UNKNOWN, boundaries, spell, target_ids
from jaxpt.text.vocabulary import Vocabulary
from jaxpt.text.words import WordSplitter

_BOUNDARY = "\n"  # which no word holds
_ROWS, _STEPS = 64, 16  # of a call; the state carries over to the next
_LOGIT_ROWS = 256


@jax.jit
@jax.default_matmul_precision("highest")
def _score_steps(
    layers: tuple[CharacterCnn, LstmStack, SampledSoftmax],
    spellings: jax.Array,
    targets: jax.Array,
    state: LSTMState,
) -> tuple[jax.Array, jax.Array, LSTMState]:
    words, stack, softmax = layers
    outputs, state = stack(words(spellings), state)

    def score(position: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits, target = softmax.logits(position[0]), position[1]
        return log_probabilities(logits, target), (logits.argmax() == target) & (target != UNKNOWN)

    positions = outputs[-1].reshape(targets.size, -1), targets.reshape(-1)
    scores, greedy = jax.lax.map(score, positions, batch_size=_LOGIT_ROWS)
    results = scores.reshape(targets.shape), greedy.reshape(targets.shape), state
    return jax.tree.map(constrain, results)


class ElmoLanguageModel(ElmoModel, LanguageModel):
    """A word outside the vocabulary is read by its spelling, and predicted as the unknown word."""

    description = "an ELMo language model"
    generates = False
    context_length = 2**31 - 1  # an LSTM has no window
    rolling_rule = (
        "each line is a sentence, read from a zero state; its words and its end are scored; the "
        "mean of both directions; words outside the vocabulary are one unknown word"
    )

    def __init__(self, network: ElmoNetwork, splitter: WordSplitter, vocabulary: Vocabulary):
        super().__init__(network.encoder, splitter)
        self.module, self.vocabulary = network, vocabulary

    def _tokens(self, text: str) -> list[str]:
        """Words, with a boundary for each line end."""
        lines = ([_BOUNDARY, *self.splitter.split(line)] for line in text.split("\n"))
        return list(itertools.chain.from_iterable(lines))[1:]

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self._tokens(text)) for text in texts]

    def token_loglikelihoods(
        self, pairs: Sequence[tuple[str, str]]
    ) -> list[list[tuple[float, bool]]]:
        """By the forward model. The two texts are split into words apart."""
        split = [(self._tokens(context), self._tokens(following)) for context, following in pairs]
        results = self._score([[_BOUNDARY, *first, *second] for first, second in split], FORWARD)
        return [
            list(zip(scores.tolist(), greedy.tolist(), strict=True))[len(context) :]
            for (context, _), (scores, greedy) in zip(split, results, strict=True)
        ]

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        return [
            (sum((score for score, _ in tokens), 0.0), all(greedy for _, greedy in tokens))
            for tokens in self.token_loglikelihoods(pairs)
        ]

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        """The mean of the two directions' log-probabilities, as in the training loss."""
        if window is not None or stride is not None:
            raise UserError("ELMo reads each line whole. Leave out the window and the stride.")
        texts = as_list(texts)
        owners, sentences = [], []
        for owner, text in enumerate(texts):
            for words in filter(None, map(self.splitter.split, text.split("\n"))):
                owners.append(owner)
                sentences.append([_BOUNDARY, *words, _BOUNDARY])
        forward = self._score(sentences, FORWARD)
        backward = self._score([sentence[::-1] for sentence in sentences], BACKWARD)
        totals = [(0.0, 0)] * len(texts)
        for owner, (one, _), (other, _) in zip(owners, forward, backward, strict=True):
            total, count = totals[owner]
            totals[owner] = total + float(one.sum() + other.sum()) / 2, count + len(one)
        return totals

    def generate(self, prompts: Sequence[str], *arguments: Any, **options: Any) -> list[str]:
        raise UserError(
            "ELMo scores text and does not generate it. Use a GPT, or Flair's forward model."
        )

    def _score(self, sequences: Sequence[list[str]], way: int) -> list[tuple[np.ndarray, ...]]:
        """For each token of a sequence but the first: its log-probability, and if it is greedy."""
        results: dict[int, tuple[np.ndarray, ...]] = {}
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        with progress("Scoring", len(order)) as bar:
            for start in range(0, len(order), _ROWS):
                group = order[start : start + _ROWS]
                scores, greedy = self._score_group([sequences[index] for index in group], way)
                for row, index in enumerate(group):
                    scored = len(sequences[index]) - 1
                    results[index] = scores[row, :scored], greedy[row, :scored]
                bar.advance(len(group))
        return [results[index] for index in range(len(sequences))]

    def _score_group(self, sequences: Sequence[list[str]], way: int) -> tuple[np.ndarray, ...]:
        spec, rows = self.encoder.spec, bucket(len(sequences), smallest=1)
        layers = self.encoder.words, self.encoder.stacks[way], self.module.softmax
        state, scores, greedy = spec.zero_state(rows), [], []
        for start in range(0, max(len(sequences[0]) - 1, 1), _STEPS):
            tokens = np.full((rows, _STEPS + 1), _BOUNDARY, object)
            for row, sequence in enumerate(sequences):
                part = sequence[start : start + _STEPS + 1]
                tokens[row, : len(part)] = part
            flat = tokens.ravel().tolist()
            spellings = spell(flat, spec.max_characters).reshape(*tokens.shape, -1)
            targets = target_ids(flat, self.vocabulary).reshape(tokens.shape)
            spellings[tokens == _BOUNDARY] = boundaries(spec.max_characters)[way]
            targets[tokens == _BOUNDARY] = way
            *found, state = _score_steps(layers, spellings[:, :-1], targets[:, 1:], state)
            scores.append(np.asarray(found[0], np.float64))
            greedy.append(np.asarray(found[1]))
        return np.concatenate(scores, 1), np.concatenate(greedy, 1)
