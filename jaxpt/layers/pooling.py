"""A sentence embedding as sentence-transformers declares it: pooling, and then a few small layers.

It runs on the host, on the top layer's states. It is among a model's assets, and is never trained.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import safetensors.numpy

from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields

_FORMAT = 1
FILES = _SETTINGS_FILE, _WEIGHTS_FILE = "pooling.json", "pooling.safetensors"

# Each takes a text's (tokens, dim) states, and the tokens' positions counted from 1.
MODES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: np.average(states, 0, positions),
    "lasttoken": lambda states, _: states[-1],
}
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.Tanh": np.tanh,
    "torch.nn.modules.activation.ReLU": lambda x: np.maximum(x, 0),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SentencePooling:
    """The names are sentence-transformers' own. With a `refusal`, nothing else is set."""

    refusal: str | None = None  # what the model declares and jaxpt cannot compute
    max_length: int = 0
    modes: list[str] = dataclasses.field(default_factory=list)
    include_prompt: bool = True
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: int | None = None
    # Each has a `type`, a `config`, and `weights` by name.
    layers: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def require_supported(self) -> None:
        if self.refusal:
            raise UserError(
                f"jaxpt cannot compute the sentence embedding that this model declares: "
                f"{self.refusal}. To use its network alone, copy its folder without modules.json."
            )

    @property
    def prompt(self) -> str:
        return self.prompts[self.default_prompt_name] if self.default_prompt_name else ""

    def pool(self, states: np.ndarray, prompt_length: int) -> np.ndarray:
        """One text's (positions, dim) states to a vector."""
        skipped = 0 if self.include_prompt else min(prompt_length, len(states) - 1)
        positions = np.arange(skipped, len(states)) + 1
        return np.concatenate([MODES[mode](states[skipped:], positions) for mode in self.modes])

    def project(self, x: np.ndarray) -> np.ndarray:
        """The pooled (texts, size) vectors to the embeddings."""
        for layer in self.layers:
            config, weights = layer["config"], layer["weights"]
            if layer["type"] == "Dense":
                y = x @ weights["linear.weight"].T + weights.get("linear.bias", 0)
                x = ACTIVATIONS[config["activation_function"]](y)
            elif layer["type"] == "LayerNorm":
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
                x = x * weights["norm.weight"] + weights["norm.bias"]
            else:
                x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        return x[:, : self.truncate_dim]

    def to_assets(self) -> dict[str, bytes]:
        layers = [layer | {"weights": list(layer["weights"])} for layer in self.layers]
        weights = {
            f"{index}.{name}": array
            for index, layer in enumerate(self.layers)
            for name, array in layer["weights"].items()
        }
        return {
            _SETTINGS_FILE: store_fields(_FORMAT, **vars(self) | {"layers": layers}),
            _WEIGHTS_FILE: safetensors.numpy.save(weights),
        }

    @classmethod
    def from_assets(cls, assets: Mapping[str, bytes]) -> Self | None:
        """None for a model that declares no sentence embedding."""
        if not assets.keys() >= set(FILES):
            return None
        weights = safetensors.numpy.load(assets[_WEIGHTS_FILE])
        with stored_fields(assets[_SETTINGS_FILE], "pooling", _FORMAT) as fields:
            for index, layer in enumerate(fields["layers"]):
                layer["weights"] = {name: weights[f"{index}.{name}"] for name in layer["weights"]}
            return cls(**fields)
