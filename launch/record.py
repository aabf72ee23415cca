"""What was launched, kept on the user's machine so that later commands can find it."""

import dataclasses
import json
import os
import pathlib

from jaxpt.utils.errors import UserError

FORMAT_VERSION = 1
CREDENTIALS = "credentials.env"  # which only the user may read, and which ends with the launch


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    zone: str
    project: str | None
    accelerator: str
    provision: str  # "now", "queued" or "existing"
    spot: bool
    create_flags: list[str]
    token: str  # labels every resource that this launch creates
    arguments: list[str]  # of `jaxpt`
    max_restarts: int

    @property
    def folder(self) -> pathlib.Path:
        """Holds the record, and the files that every host gets."""
        return _folder(self.name)

    def save(self) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        draft = self.folder / "launch.partial"
        draft.write_text(json.dumps(fields, indent=2))
        draft.replace(self.folder / "launch.json")

    def forget(self) -> None:
        if self.is_open():  # otherwise the record may be that of a later launch of this name
            for name in ("launch.json", "code.tar.gz", CREDENTIALS):
                (self.folder / name).unlink(missing_ok=True)

    def is_open(self) -> bool:
        return self.name in names() and read(self.name) == self


def _root() -> pathlib.Path:
    state = pathlib.Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "jaxpt" / "launches"


def _folder(name: str) -> pathlib.Path:
    return _root() / name


def names() -> list[str]:
    return sorted(path.parent.name for path in _root().glob("*/launch.json"))


def read(name: str) -> Launch:
    if name not in names():
        raise UserError(
            f"No launch named {name} is open on this machine. "
            f"Open ones: {', '.join(names()) or 'none'}."
        )
    path = _folder(name) / "launch.json"
    try:
        fields = json.loads(path.read_text())
        if fields.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{path} is from a later version of jaxpt. Update this one.")
        return Launch(**fields)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it, and its TPU with gcloud.") from None
