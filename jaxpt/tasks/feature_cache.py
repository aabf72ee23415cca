"""A frozen encoder's states, computed once and mapped from the cache by every epoch and run.

A store holds the states of a set of inputs, end to end in the order of the inputs' digests. So it
serves any run with the same encoder and texts, whatever their order, labels, head or seed.
"""

import dataclasses
import functools
import hashlib
import math
import pathlib
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.data.cache import cached_folder, digest_of
from jaxpt.encoder import BaseEncoderMethod, Packed
from jaxpt.method import Batch
from jaxpt.sharding import Frozen, constrain
from jaxpt.tasks.batches import Example, inference_batches
from jaxpt.tasks.heads import FIXED, TaskNetwork
from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import UserError

_FORMAT = 1

Shapes = Mapping[str, jax.ShapeDtypeStruct]  # of one position, by name


def is_worthwhile(config: ConfigDict, encoder_method: BaseEncoderMethod) -> bool:
    """Hosts would have to agree on which of them lack a store, so several compute as they go."""
    is_wanted = config.encoder.frozen and config.encoder.get("cache_gb")
    return bool(is_wanted) and encoder_method.contextual and jax.process_count() == 1


class FeatureCache:
    """For one frozen encoder. A task's own arrays, whose names start with its name, are kept."""

    def __init__(self, config: ConfigDict, encoder_method: BaseEncoderMethod, task: str) -> None:
        self._config, self._featurizer, self._prefix = config, encoder_method, f"{task}."
        self._encoder_digest: str | None = None
        self._notice = functools.cache(notice)  # every validation would repeat it

        @functools.partial(jax.jit, static_argnums=0)
        @jax.default_matmul_precision("highest")
        def compute(graph: Any, state: Any, batch: Batch) -> dict[str, jax.Array]:
            inputs = jax.tree.map(lambda array: constrain(array[:, 0], "batch"), batch["inputs"])
            return nnx.merge(graph, state).fixed_states(encoder_method, inputs)

        self._compute = compute

    def with_states(
        self, model: TaskNetwork, examples: Sequence[Example], others: Sequence[Example] = ()
    ) -> Sequence[Example]:
        """The examples, with states in place of the encoder's inputs if there is room for them.

        The `others` share the store.
        """
        every = [packed for example in (*examples, *others) for packed in example.inputs]
        inputs = [self._only(packed, of_task=False) for packed in every]
        digests = [_digest({**packed.arrays, "length": packed.length}) for packed in inputs]
        try:
            states = self._states(
                model, dict(sorted(dict(zip(digests, inputs, strict=True)).items()))
            )
        except (OSError, UserError) as error:
            self._notice(f"The frozen encoder's states are computed anew each time. {error}")
            return examples
        in_order = (states[digest] for digest in digests)

        def replaced(packed: Packed) -> Packed:
            arrays = {**self._only(packed, of_task=True).arrays, **next(in_order)}
            return dataclasses.replace(packed, arrays=arrays)

        return [Example(tuple(map(replaced, one.inputs)), one.targets) for one in examples]

    def _only(self, packed: Packed, of_task: bool) -> Packed:
        arrays = {n: a for n, a in packed.arrays.items() if n.startswith(self._prefix) == of_task}
        return dataclasses.replace(packed, arrays=arrays)

    def _states(
        self, model: TaskNetwork, inputs: Mapping[str, Packed]
    ) -> dict[str, dict[str, np.ndarray]]:
        """By the digest of an input, its arrays in the store."""
        examples = [Example((packed,)) for packed in inputs.values()]
        _, batch = next(inference_batches(examples, self._config))
        shapes = {
            name: jax.ShapeDtypeStruct(array.shape[2:], array.dtype)
            for name, array in self._compute.eval_shape(*nnx.split(model), batch).items()
        }
        sizes = [1 if model.reads_pooled else example.length for example in examples]
        offsets = np.cumsum([0, *sizes]).tolist()
        gigabytes = offsets[-1] * sum(map(_bytes, shapes.values())) / 1e9
        if gigabytes > self._config.encoder.cache_gb:
            raise UserError(f"To keep them, raise encoder.cache_gb above {gigabytes:.3g}.")

        def build(folder: pathlib.Path) -> None:
            size, place = f"{math.ceil(1000 * gigabytes):,} MB", folder.parent
            try:
                if 2 * gigabytes > shutil.disk_usage(folder).free / 1e9:
                    raise UserError(f"{size} is over half of the room in JAXPT_CACHE_DIR, {place}.")
                notice(f"Keeping {size} of the frozen encoder's states in {place}.")
                self._write(folder, model, examples, shapes, offsets)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)  # a draft is large, and is not resumed
                raise

        recipe = {
            "format": _FORMAT,
            "encoder": self._digest_of_encoder(model),
            "inputs": digest_of(list(inputs)),
            "arrays": {name: [shape.shape, shape.dtype.name] for name, shape in shapes.items()},
            "platform": jax.default_backend(),
        }
        folder = cached_folder("features", recipe, build)
        stored = {FIXED + n: _mapped(folder / n, offsets[-1], shape) for n, shape in shapes.items()}
        return {
            digest: {name: array[start:stop] for name, array in stored.items()}
            for digest, start, stop in zip(inputs, offsets, offsets[1:], strict=False)
        }

    def _write(
        self,
        folder: pathlib.Path,
        model: TaskNetwork,
        examples: Sequence[Example],
        shapes: Shapes,
        offsets: Sequence[int],
    ) -> None:
        graph, state = nnx.split(model)
        for name in shapes:
            (folder / name).write_bytes(b"")
        with progress("Encoding", len(examples)) as bar:
            for group, batch in inference_batches(examples, self._config):
                for name, rows in jax.device_get(self._compute(graph, state, batch)).items():
                    with (folder / name).open("r+b") as file:
                        for index, row in zip(group, rows, strict=False):
                            file.seek(offsets[index] * _bytes(shapes[name]))
                            file.write(row[: offsets[index + 1] - offsets[index]].tobytes())
                bar.advance(len(group))

    def _digest_of_encoder(self, model: TaskNetwork) -> str:
        if self._encoder_digest is None:
            assets = {
                n: np.frombuffer(a, np.uint8) for n, a in self._featurizer.to_assets().items()
            }
            weights = nnx.to_flat_state(nnx.state(model.encoder, Frozen))
            self._encoder_digest = _digest(assets | {str(p): v.get_value() for p, v in weights})
        return self._encoder_digest


def _bytes(shape: jax.ShapeDtypeStruct) -> int:
    return math.prod(shape.shape) * shape.dtype.itemsize


def _mapped(file: pathlib.Path, positions: int, shape: jax.ShapeDtypeStruct) -> np.ndarray:
    if not positions:  # an empty file cannot be mapped
        return np.zeros((0, *shape.shape), shape.dtype)
    return np.asarray(np.memmap(file, shape.dtype, "r", shape=(positions, *shape.shape)))


def _digest(arrays: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name])
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
