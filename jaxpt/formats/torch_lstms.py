"""The weights of PyTorch's LSTMs, under our names."""

from collections.abc import Mapping

import numpy as np


def lstm_from_torch(
    tensors: Mapping[str, np.ndarray], prefix: str = "", suffix: str = "l0"
) -> dict[str, np.ndarray]:
    """An `LSTM`'s weights, from the `{prefix}weight_ih_{suffix}` and so on of a `torch.nn.LSTM`."""

    def tensor(name: str) -> np.ndarray:
        return np.asarray(tensors[f"{prefix}{name}_{suffix}"], np.float32)

    weights = {
        "input_kernel": tensor("weight_ih").T,
        "recurrent_kernel": tensor("weight_hh").T,
        "bias": np.stack([tensor("bias_ih"), tensor("bias_hh")]).sum(0),  # `+` would broadcast
    }
    if f"{prefix}weight_hr_{suffix}" in tensors:
        weights["projection"] = tensor("weight_hr").T
    return weights


def bilstm_from_torch(
    tensors: Mapping[str, np.ndarray], layers: int, prefix: str = ""
) -> dict[str, np.ndarray]:
    """A `BiLSTM`'s weights, by name, from those of a bidirectional `torch.nn.LSTM`."""
    return {
        f"{direction}.{layer}.{name}": value
        for layer in range(layers)
        for direction, ending in (("forward", ""), ("backward", "_reverse"))
        for name, value in lstm_from_torch(tensors, prefix, f"l{layer}{ending}").items()
    }
