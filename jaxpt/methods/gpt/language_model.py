"""A trained or imported GPT as a `LanguageModel` and an `Encoder`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpt.core.encoder import Encoder
from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import Attending, AttentionMap, LanguageModel, as_list, stop_strings
from jaxpt.core.mesh import constrain
from jaxpt.core.progress import progress
from jaxpt.core.rolling import rolling_windows, window_and_stride
from jaxpt.decoding.beam import BeamSearch
from jaxpt.decoding.options import check_generation
from jaxpt.decoding.sampling import make_sampler
from jaxpt.layers.cache import separate_blocks
from jaxpt.layers.transformer import Block
from jaxpt.methods.gpt.featurizer import GptFeaturizer, first_markers
from jaxpt.methods.gpt.network import GptNetwork
from jaxpt.methods.gpt.scoring import Request, Scores, score
from jaxpt.methods.gpt.writing import Draft, Writer
from jaxpt.text.bpe import Bpe

_STEPS_BETWEEN_STOP_CHECKS = 4


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(network: GptNetwork, ids: jax.Array) -> jax.Array:
    x = network.embed(ids[None], np.arange(len(ids)))
    return constrain(network.transformer.attention_maps(x)["self"][:, 0])


class GptLanguageModel(LanguageModel, Encoder, Attending):
    description = "a GPT language model"

    def __init__(self, network: GptNetwork, tokenizer: Bpe) -> None:
        super().__init__(network)
        self.tokenizer = tokenizer
        self.context_length = network.context

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        return separate_blocks(self.module.transformer)

    def featurizer(self) -> GptFeaturizer:
        return GptFeaturizer(self.module.transformer.spec, self.context_length, self.tokenizer)

    def encoder_weights(self) -> Mapping[str, Any]:
        return {**self.weights(), "markers": first_markers(self.module, self.tokenizer)}

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text), np.int32)

    def _encode_context(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text) or [self.tokenizer.end_of_text], np.int32)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self.tokenizer.encode(text)) for text in as_list(texts)]

    def attention(self, text: str) -> dict[str, AttentionMap]:
        ids = self._encode(text)
        if not 1 <= len(ids) <= self.context_length:
            raise UserError(
                f"The text has {len(ids):,} tokens. Give from 1 to {self.context_length:,}."
            )
        tokens = [self.tokenizer.decode([token]) for token in ids]
        return {"self": AttentionMap(np.asarray(_attention(self.module, ids)), tokens, tokens)}

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """The two texts are tokenised apart, once the context's last spaces have moved across.

        A context that is too long loses its beginning.
        """
        return [(float(logs.sum()), bool(greedy.all())) for logs, greedy in self._score(pairs)]

    def token_loglikelihoods(
        self, pairs: Sequence[tuple[str, str]]
    ) -> list[list[tuple[float, bool]]]:
        scores = self._score(pairs)
        return [list(zip(logs.tolist(), greedy.tolist(), strict=True)) for logs, greedy in scores]

    def _score(self, pairs: Sequence[tuple[str, str]]) -> list[Scores]:
        requests, encode_context = [], functools.lru_cache(self._encode_context)
        for context, continuation in pairs:
            trimmed = context.rstrip(" ") if continuation else context
            scored = self._encode(context[len(trimmed) :] + continuation)
            if len(scored) > self.context_length:
                raise UserError(
                    f"A continuation of {len(scored):,} tokens is longer than the model's context "
                    f"of {self.context_length:,}. Use rolling_loglikelihood for long texts."
                )
            tokens = np.append(encode_context(trimmed)[-self.context_length :], scored)
            requests.append(Request(tokens[-self.context_length - 1 :], len(scored)))
        return score(self.module, self._blocks, requests)

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        window, stride = window_and_stride(window, stride, self.context_length)
        requests, owners = [], []
        for owner, tokens in enumerate(map(self._encode, as_list(texts))):
            for part, scored in rolling_windows(len(tokens), window, stride):
                requests.append(Request(tokens[part], scored))
                owners.append(owner)
        totals = [(0.0, 0)] * len(as_list(texts))
        scores = score(self.module, self._blocks, requests)
        for owner, (logs, _) in zip(owners, scores, strict=True):
            totals[owner] = totals[owner][0] + float(logs.sum()), totals[owner][1] + len(logs)
        return totals

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: Sequence[str] = (),
        beams: int = 1,
        length_penalty: float = 0.6,
    ) -> list[str]:
        """A continuation ends at end-of-text. Past the context length, the window slides."""
        sampler, search = make_sampler(temperature, top_k, top_p), BeamSearch(beams, length_penalty)
        check_generation(max_new_tokens, sampler, search)
        writer, drafts = self._writer(max_new_tokens, stop), self._drafts(as_list(prompts), seed)
        ends = writer.ending_tokens() if beams > 1 else None
        with progress("Generating", len(drafts)) as bar:
            for batch in writer.batches(drafts, beams):
                if ends is not None:
                    writer.search(batch, search, ends)
                else:
                    steps = _STEPS_BETWEEN_STOP_CHECKS if stop else max_new_tokens
                    for _ in writer.sample(batch, sampler, steps):
                        bar.advance(0)
                bar.advance(len(batch))
        return [draft.text for draft in drafts]

    def stream(self, prompt: str, max_new_tokens: int = 20, **options: Any) -> Iterator[str]:
        """Token by token, except that beam search knows its text only at the end."""
        sampling = ("temperature", "top_k", "top_p")
        others = options.keys() - {*sampling, "seed", "stop", "beams", "length_penalty"}
        if others or options.get("beams", 1) != 1 or max_new_tokens < 1:
            yield from super().stream(prompt, max_new_tokens, **options)
            return
        writer = self._writer(max_new_tokens, options.get("stop", ()))
        drafts, shown = self._drafts([prompt], options.get("seed", 0)), 0
        for _ in writer.sample(drafts, make_sampler(*map(options.get, sampling)), steps=1):
            if piece := writer.settled(drafts[0])[shown:]:
                shown += len(piece)
                yield piece

    def _writer(self, max_new_tokens: int, stop: Sequence[str]) -> Writer:
        return Writer(self.module, self._blocks, self.tokenizer, max_new_tokens, stop_strings(stop))

    def _drafts(self, prompts: Sequence[str], seed: int) -> list[Draft]:
        return [
            Draft(prompt, self._encode_context(prompt), (seed % 2**32, index))
            for index, prompt in enumerate(prompts)
        ]
