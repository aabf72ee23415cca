"""The stored form of splitters and vocabularies: a JSON object with a format version."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from jaxpt.core.errors import UserError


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
        raise UserError(
            f"The stored {what} is damaged ({error}). Restore the run folder from a copy."
        ) from None
