"""From prompts to texts: batches, stop strings, and what happens at the end of the context."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import before_stop
from jaxpt.decoding.beam import BeamSearch
from jaxpt.decoding.sampling import Sampler
from jaxpt.layers.transformer import Block
from jaxpt.methods.gpt.generation import Continuing, most_rows
from jaxpt.methods.gpt.network import GptNetwork
from jaxpt.text.bpe import Bpe


@dataclasses.dataclass
class Draft:
    """A prompt, and what has been written after it so far."""

    prompt: str
    context: np.ndarray
    seed: tuple[int, ...]
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    is_finished: bool = False


@dataclasses.dataclass(frozen=True)
class Writer:
    network: GptNetwork
    blocks: Sequence[Block]
    tokenizer: Bpe
    max_new_tokens: int
    stop: tuple[str, ...]

    def batches(self, drafts: Sequence[Draft], beams: int) -> Iterator[list[Draft]]:
        """Prompts that start alike go together, so that their beginning is read once."""
        if not drafts or not self.max_new_tokens:
            return
        drafts = sorted(drafts, key=lambda draft: draft.context.tobytes())
        longest = max(len(draft.context) for draft in drafts) + self.max_new_tokens - 1
        rows = max(most_rows(self.network, longest) // beams, 1)
        rows = 1 << rows.bit_length() - 1
        for start in range(0, len(drafts), rows):
            yield drafts[start : start + rows]

    def sample(self, drafts: Sequence[Draft], sampler: Sampler, steps: int) -> Iterator[None]:
        """Writes the drafts, and pauses after every `steps` tokens."""
        context, end = self.network.context, self.tokenizer.end_of_text
        # Positions are absolute, so a window that slides past the context is read anew each time.
        while drafts := [draft for draft in drafts if not draft.is_finished]:
            prompts = [
                np.append(d.context, np.array(d.tokens, np.int32))[-context:] for d in drafts
            ]
            limits = [
                min(self.max_new_tokens - len(draft.tokens), context + 1 - len(prompt))
                for draft, prompt in zip(drafts, prompts, strict=True)
            ]
            batch = Continuing(self.network, self.blocks, prompts, limits)
            while not batch.is_over:
                seeds = [(*draft.seed, len(draft.tokens)) for draft in drafts]
                for row, tokens in batch.sample(steps, sampler, seeds, end).items():
                    self._add(drafts[row], tokens)
                    if drafts[row].is_finished:
                        batch.close(row)
                yield

    def search(self, drafts: Sequence[Draft], search: BeamSearch, ends: np.ndarray) -> None:
        room = self.network.context + 1 - self.max_new_tokens
        if room < 1:
            raise UserError(
                f"Beam search makes at most the model's context of {self.network.context:,} "
                f"tokens, not {self.max_new_tokens:,}. Ask for fewer, or use one beam."
            )
        prompts, limits = [d.context[-room:] for d in drafts], [self.max_new_tokens] * len(drafts)
        found = Continuing(self.network, self.blocks, prompts, limits).search(search, ends)
        for draft, tokens in zip(drafts, found, strict=True):
            self._add(draft, tokens)

    def ending_tokens(self) -> np.ndarray:
        """The tokens that close a beam: the end of text, and those that hold a stop string."""
        ids = range(self.tokenizer.vocab_size if self.stop else 0)
        stopping = [i for i in ids if self._stops(self.tokenizer.decode([i]))]
        return np.array([self.tokenizer.end_of_text, *stopping], np.int32)

    def settled(self, draft: Draft) -> str:
        """The part of a draft's text that no later token can change."""
        if draft.is_finished:
            return draft.text
        text = draft.text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        begun = (n for stop in self.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def _stops(self, text: str) -> bool:
        return any(stop in text for stop in self.stop)

    def _add(self, draft: Draft, tokens: list[int]) -> None:
        end = self.tokenizer.end_of_text
        draft.tokens += tokens[: tokens.index(end)] if end in tokens else tokens
        text = self.tokenizer.decode_after(draft.prompt, draft.tokens)
        draft.text = before_stop(text, self.stop)
        is_full = len(draft.tokens) == self.max_new_tokens
        draft.is_finished = is_full or end in tokens or self._stops(text)
