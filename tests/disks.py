"""Disks that are full or read-only, for root too."""

import builtins
import contextlib
import errno
import io
import os
import resource
from unittest import mock


@contextlib.contextmanager
def room_for(size):
    """No file grows past this many bytes. Compile nothing meanwhile, and use `capsys`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder):
    def guarded(function, writes):
        def call(path, *arguments, **options):
            if f"{path}/".startswith(f"{folder}/") and writes(*arguments, **options):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return function(path, *arguments, **options)

        return call

    opening = guarded(open, lambda mode="r", *_, **__: set(mode) & set("wax+"))
    opening_raw = guarded(os.open, lambda flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR))
    with (
        mock.patch.object(builtins, "open", opening),
        mock.patch.object(io, "open", opening),
        mock.patch.multiple(os, open=opening_raw, mkdir=guarded(os.mkdir, lambda *_, **__: True)),
    ):
        yield


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
