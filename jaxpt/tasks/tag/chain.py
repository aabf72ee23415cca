"""The states of a tagger's CRF, the moves between them, and the decoding of whole sentences."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.buckets import padded
from jaxpt.core.mesh import constrain
from jaxpt.layers import crf
from jaxpt.tasks.tag.scoring import Tags, in_scheme

SCHEMES = ("BIOES", "BIO")  # each name is also the list of its roles
_ROWS, _SHORTEST = 32, 32


class Chain:
    """Spans are learned in `scheme`, whichever the data has, and are written as the data's are.

    Tags that mark no spans are the states as they stand, and any may follow any.
    """

    def __init__(self, labels: Sequence[str], data_scheme: str | None, scheme: str) -> None:
        self._data_scheme, self._scheme = data_scheme, scheme
        self.states = list(labels)
        self._allowed = np.ones((len(labels) + 1,) * 2, bool)
        if data_scheme:
            types = sorted({label[1:] for label in labels if label != "O"})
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
            scores = np.zeros((_ROWS, time, len(self.states)), np.float32)
            lengths = np.zeros(_ROWS, np.int32)
            for row, index in enumerate(group):
                lengths[row] = len(emissions[index])
                scores[row, : lengths[row]] = emissions[index]
            true = padded([paths[index] or [] for index in group], (_ROWS, time))
            found, likelihoods = jax.device_get(_decoded(scores, transitions, lengths, true))
            for row, index in enumerate(group):
                best[index] = self.tags(found[row, : lengths[row]].tolist())
                if paths[index]:
                    losses.append(-float(likelihoods[row]))
        return best, losses


def _groups(lengths: Sequence[int]) -> Iterator[tuple[list[int], int]]:
    """Padding costs less here than compiling, so the lengths grow fourfold."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    time = _SHORTEST
    for start in range(0, len(order), _ROWS):
        group = order[start : start + _ROWS]
        while time < lengths[group[-1]]:
            time *= 4
        yield group, time


@jax.jit
def _decoded(
    emissions: jax.Array, transitions: jax.Array, lengths: jax.Array, paths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    chain = emissions, transitions, lengths
    return constrain(crf.viterbi(*chain)), constrain(crf.log_likelihoods(*chain, paths))
