"""A trained or imported GPT as a `LanguageModel` and an `Encoder`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.buckets import bucket, by_length, padded
from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import LanguageModel
from jaxpt.core.progress import progress
from jaxpt.decoding.sampling import Sampler, make_sampler
from jaxpt.layers.basic import log_probabilities
from jaxpt.methods.gpt.featurizer import GptFeaturizer, first_markers
from jaxpt.methods.gpt.network import GptNetwork
from jaxpt.text.bpe import ByteBpe

_TOKENS_PER_CALL = 2048
_LOGIT_ROWS_PER_CALL = 512


class _Request(NamedTuple):
    tokens: list[int]
    scored: int  # how many tokens at the end are scored


@jax.jit
@jax.default_matmul_precision("highest")
def _states(network: GptNetwork, ids: jax.Array) -> jax.Array:
    return network(ids)


@jax.jit
@jax.default_matmul_precision("highest")
def _score(network: GptNetwork, states: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
    logits = network.logits(states)
    return log_probabilities(logits, targets), logits.argmax(-1) == targets


@functools.partial(jax.jit, static_argnames="sampler")
@jax.default_matmul_precision("highest")
def _next_tokens(
    network: GptNetwork, ids: jax.Array, last: jax.Array, keys: jax.Array, sampler: Sampler
) -> jax.Array:
    return sampler(network.logits(network(ids)[jnp.arange(len(ids)), last]), keys)


class GptLanguageModel(LanguageModel, Encoder):
    description = "a GPT language model"

    def __init__(self, network: GptNetwork, tokenizer: ByteBpe) -> None:
        super().__init__(network)
        self.tokenizer = tokenizer
        self.context_length = network.positions.shape[0]

    def featurizer(self) -> GptFeaturizer:
        return GptFeaturizer(self.module.transformer.spec, self.context_length, self.tokenizer)

    def encoder_weights(self) -> Mapping[str, Any]:
        return {**self.weights(), "markers": first_markers(self.module, self.tokenizer)}

    def _encode_context(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) or [self.tokenizer.end_of_text]

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """The two texts are tokenised apart, once the context's last spaces have moved across.

        A context that is too long loses its beginning.
        """
        requests = []
        for context, continuation in pairs:
            trimmed = context.rstrip(" ") if continuation else context
            scored = self.tokenizer.encode(context[len(trimmed) :] + continuation)
            if len(scored) > self.context_length:
                raise UserError(
                    f"A continuation of {len(scored):,} tokens is longer than the model's context "
                    f"of {self.context_length:,}. Use rolling_loglikelihood for long texts."
                )
            tokens = self._encode_context(trimmed) + scored
            requests.append(_Request(tokens[-self.context_length - 1 :], len(scored)))
        return self._score_requests(requests)

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        window = self.context_length if window is None else window
        stride = window if stride is None else stride
        if not (2 <= window <= self.context_length and 1 <= stride <= window):
            raise UserError(
                f"The window ({window}) must be from 2 to the model's {self.context_length} "
                f"tokens, and the stride ({stride}) from 1 to the window."
            )
        requests, owners = [], []
        for owner, tokens in enumerate(map(self.tokenizer.encode, _as_list(texts))):
            done = 0
            for start in range(0, len(tokens), stride):
                end = min(start + window, len(tokens))
                if end > (first := max(done, start + 1)):
                    requests.append(_Request(tokens[start:end], end - first))
                    owners.append(owner)
                done = end
        totals = [(0.0, 0)] * len(_as_list(texts))
        scores = self._score_requests(requests)
        for owner, request, (score, _) in zip(owners, requests, scores, strict=True):
            totals[owner] = totals[owner][0] + score, totals[owner][1] + request.scored
        return totals

    def _score_requests(self, requests: Sequence[_Request]) -> list[tuple[float, bool]]:
        results = [(0.0, True)] * len(requests)
        lengths = [len(request.tokens) - 1 for request in requests]
        with progress("Scoring", sum(lengths)) as bar:
            for group, shape in by_length(lengths, self.context_length, _TOKENS_PER_CALL):
                inputs = padded([requests[index].tokens[:-1] for index in group], shape)
                states = np.asarray(_states(self.module, inputs))
                # Only the scored positions are projected to the vocabulary.
                chosen, targets = [], []
                for row, index in enumerate(group):
                    first = lengths[index] - requests[index].scored
                    chosen.append(states[row, first : lengths[index]])
                    targets += requests[index].tokens[first + 1 :]
                scores, greedy = self._score_states(
                    np.concatenate(chosen), np.array(targets, np.int32)
                )
                start = 0
                for index in group:
                    part = slice(start, start := start + requests[index].scored)
                    results[index] = float(scores[part].sum()), bool(greedy[part].all())
                bar.advance(sum(lengths[index] for index in group))
        return results

    def _score_states(self, states: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        scores, greedy = np.zeros(len(targets), np.float64), np.zeros(len(targets), bool)
        for start in range(0, len(targets), _LOGIT_ROWS_PER_CALL):
            count = min(len(targets) - start, _LOGIT_ROWS_PER_CALL)
            rows = np.minimum(start + np.arange(bucket(count)), len(targets) - 1)
            scores[rows], greedy[rows] = _score(self.module, states[rows], targets[rows])
        return scores, greedy

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> list[str]:
        """A continuation ends at end-of-text. Past the context length, the window slides."""
        sampler = make_sampler(temperature, top_k, top_p)
        if max_new_tokens < 0:
            raise UserError(f"max_new_tokens cannot be negative, as {max_new_tokens} is.")
        contexts = [self._encode_context(prompt) for prompt in _as_list(prompts)]
        continuations: list[list[int]] = [[] for _ in contexts]
        lengths = [len(context) + max_new_tokens for context in contexts]
        with progress("Generating", len(contexts) * max_new_tokens) as bar:
            for group, (rows, _) in by_length(lengths, self.context_length, _TOKENS_PER_CALL):
                for step in range(max_new_tokens):
                    group = [index for index in group if len(continuations[index]) == step]
                    if not group:
                        break
                    texts = [contexts[index] + continuations[index] for index in group]
                    draws = [(seed % 2**32, index, step) for index in group]
                    tokens = self._extend(texts, draws, rows, sampler)
                    for index, token in zip(group, tokens, strict=False):
                        if token != self.tokenizer.end_of_text:
                            continuations[index].append(token)
                    bar.advance(len(group))
        return [self.tokenizer.decode(tokens) for tokens in continuations]

    def _extend(
        self, texts: list[list[int]], draws: Sequence[Sequence[int]], rows: int, sampler: Sampler
    ) -> list[int]:
        texts = [text[-self.context_length :] for text in texts]
        length = min(bucket(max(map(len, texts))), self.context_length)
        last, key_data = np.zeros(rows, np.int32), np.zeros((rows, 2), np.uint32)
        last[: len(texts)] = [len(text) - 1 for text in texts]
        key_data[: len(texts)] = [np.random.SeedSequence(draw).generate_state(2) for draw in draws]
        keys = jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")
        return _next_tokens(
            self.module, padded(texts, (rows, length)), last, keys, sampler
        ).tolist()


def _as_list(texts: Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
