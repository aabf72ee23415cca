"""Downloads that arrive whole or not at all."""

import contextlib
import hashlib
import http.client
import io
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO

from etils import epath

from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import Unwritable, is_disk_full
from jaxpt.utils.files import filling_temporary_folder, replacing, require_writable

_TIMEOUT_SECONDS = 30


class DownloadError(Exception):
    """The message is the cause."""


Member = str | Callable[[IO[bytes]], bytes]


def download(url: str, sha256: str, targets: Mapping[Member, epath.Path]) -> None:
    """Saves members of the zip or tar archive at an address.

    The member "" is the file itself, and a function makes its content from the file.
    """
    for target in targets.values():
        try:
            require_writable(target)
        except Unwritable as error:
            raise DownloadError(f"{target.parent} cannot be written") from error
    with fetched(url, sha256) as file:
        for member, target in targets.items():
            with _open_member(file, member) as content, replacing(target) as saved:
                shutil.copyfileobj(content, saved)


@contextlib.contextmanager
def fetched(url: str, sha256: str) -> Iterator[IO[bytes]]:
    notice(f"Downloading {url}")
    with filling_temporary_folder(), tempfile.TemporaryFile() as file:
        if _receive(url, file) != sha256:
            raise DownloadError("what arrived does not have the published checksum")
        file.seek(0)
        yield file


def _receive(url: str, file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    request = urllib.request.Request(url, headers={"User-Agent": "jaxpt"})
    try:
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
            progress("Downloading", response.length) as bar,
        ):
            while block := response.read(1 << 16):
                file.write(block)
                digest.update(block)
                bar.advance(len(block), f"{file.tell() / 1e6:,.1f} MB")
            if response.length:
                raise DownloadError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        raise DownloadError(str(error)) from None
    return digest.hexdigest()


@contextlib.contextmanager
def _open_member(file: IO[bytes], member: Member) -> Iterator[IO[bytes]]:
    is_zip = zipfile.is_zipfile(file)
    file.seek(0)
    if callable(member):
        yield io.BytesIO(member(file))
    elif not member:
        yield file
    elif is_zip:
        with zipfile.ZipFile(file) as zipped, zipped.open(member) as content:
            yield content
    else:
        with tarfile.open(fileobj=file) as tarred:
            extracted = tarred.extractfile(member)
            assert extracted is not None, f"{member} is not a file"
            yield extracted
