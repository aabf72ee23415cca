"""Checkpoints: Orbax arrays, the runner's notes, and checksums of both.

Orbax restores a flipped bit without complaint. `checksums.json` is written last, so it also marks
a checkpoint as complete.
"""

import concurrent.futures
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxpt.core.errors import JaxptError, UserError
from jaxpt.core.files import read_json, write_json
from jaxpt.core.progress import warn

_CHECKSUMS = "checksums.json"
_NOTES = "notes.json"


def _handler() -> ocp.PyTreeCheckpointHandler:
    # Weights barely compress, and the attempt takes the CPU from training.
    return ocp.PyTreeCheckpointHandler(use_compression=False)


def _files(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path]]:
    for path in folder.iterdir():
        if path.is_dir():
            yield from _files(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, path


def _digest(path: epath.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _seal(folder: epath.Path) -> None:
    files = {name: path for name, path in _files(folder) if name != _CHECKSUMS and name[0] != "."}
    write_json(folder / _CHECKSUMS, {name: _digest(path) for name, path in files.items()})


def find_damage(folder: epath.Path) -> str | None:
    """What is wrong with a folder of arrays, if anything."""
    try:
        checksums = read_json(folder / _CHECKSUMS)
    except UserError:
        checksums = {}
    if not checksums:
        return "its checksums are missing or unreadable"
    present = dict(_files(folder))
    for name, checksum in checksums.items():
        if name not in present:
            return f"{name} is missing"
        if _digest(present[name]) != checksum:
            return f"{name} does not match its checksum"
    return None


def write_arrays(folder: epath.Path, arrays: Mapping[str, jax.Array]) -> None:
    with ocp.Checkpointer(_handler()) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(dict(arrays)), force=True)
    _seal(folder)


def read_arrays(
    folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """The wanted arrays, placed as described, whatever devices saved them."""
    target = dict(wanted)
    arguments = ocp.args.PyTreeRestore(
        target,
        restore_args=ocp.checkpoint_utils.construct_restore_args(target),
        partial_restore=True,
    )
    with ocp.Checkpointer(_handler()) as checkpointer:
        stored = checkpointer.metadata(folder).item_metadata
        for name, value in target.items():
            if name not in stored or stored[name].shape[: value.ndim] != value.shape:
                raise UserError(
                    f"{folder} has no array {name} of shape {value.shape}. Was config.json or the "
                    "method's code changed after training? Put it back as it was."
                )
        return checkpointer.restore(folder, args=arguments)


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._saving: concurrent.futures.Future[None] | None = None

    def path(self, step: int) -> epath.Path:
        return self._folder / str(step)

    def steps(self) -> list[int]:
        names = [path.name for path in self._folder.iterdir()] if self._folder.exists() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def notes(self, step: int) -> dict[str, Any]:
        return read_json(self.path(step) / _NOTES)

    def amend(self, step: int, notes: dict[str, Any]) -> None:
        write_json(self.path(step) / _NOTES, notes)
        _seal(self.path(step))

    def newest_sound(self, *, repair: bool = False) -> int | None:
        """The last step that passes its checksums. Only the run's owner may ask for repair."""
        if repair and self._folder.exists():
            for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):
                unfinished.rmtree()
        for step in reversed(self.steps()):
            damage = find_damage(self.path(step))
            if damage is None:
                return step
            outcome = f"It is now in {self._move_aside(step)}" if repair else "It is passed over"
            warn(f"checkpoint {self.path(step)} is damaged: {damage}. {outcome}.")
        return None

    def _move_aside(self, step: int) -> epath.Path:
        aside = self._folder.parent / "damaged"
        aside.mkdir(exist_ok=True)
        places = (aside / f"{step}.{attempt}" for attempt in itertools.count(1))
        return self.path(step).rename(next(place for place in places if not place.exists()))

    def save(
        self,
        step: int,
        arrays: Mapping[str, jax.Array],
        notes: dict[str, Any],
        *,
        keep_last: int,
        keep_step: int | None,
    ) -> None:
        """Returns once the arrays are off the devices. Older steps go when this one is complete."""
        self.wait()
        checkpointer = ocp.AsyncCheckpointer(_handler())
        checkpointer.save(self.path(step), args=ocp.args.PyTreeSave(dict(arrays)))

        def finish() -> None:
            try:
                checkpointer.wait_until_finished()
                self.amend(step, notes)
            except Exception as error:  # Orbax raises bare exceptions
                raise JaxptError(
                    f"Saving {self.path(step)} failed: {error}\nEarlier checkpoints are intact. "
                    "Mend the cause, and run the same command to resume."
                ) from error
            finally:
                checkpointer.close()
            for old in self.steps()[:-keep_last]:
                if old != keep_step:
                    self.path(old).rmtree()

        background = concurrent.futures.ThreadPoolExecutor(1)
        self._saving = background.submit(finish)
        background.shutdown(wait=False)

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
