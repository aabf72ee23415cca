"""The stored form of splitters, vocabularies and tokenizers: JSON with a format version."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Self

from tokenizers import Tokenizer

from jaxpt.utils.errors import UserError


def store_fields(version: int, **fields: Any) -> bytes:
    return json.dumps({"format": version, **fields}).encode()


@contextlib.contextmanager
def stored_fields(content: bytes, what: str, version: int) -> Iterator[dict[str, Any]]:
    """The fields of a stored object. Whatever fails in using them is reported as damage."""
    try:
        fields = json.loads(content)
        if fields.pop("format") > version:
            raise UserError(f"The stored {what} comes from a newer jaxpt. Upgrade jaxpt.")
        yield fields
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(what, error) from None


def _damaged(what: str, error: Exception) -> UserError:
    return UserError(f"The stored {what} is damaged ({error}). Restore the run folder from a copy.")


class StoredTokenizer:
    """A tokenizer of the `tokenizers` library, which is stored as its own tokenizer.json."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def to_bytes(self) -> bytes:
        return self._tokenizer.to_str().encode()

    @classmethod
    def _around(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls._around(Tokenizer.from_buffer(content))
        except Exception as error:  # the library raises nothing narrower
            raise _damaged("tokenizer", error) from None
