"""Writes a model in another tool's format."""

import pkgutil
import typing

from jaxpt.utils.errors import require_choice

if typing.TYPE_CHECKING:  # `jaxpt export --help` reads the table, and should not wait for imports
    from jaxpt.models import Model
    from jaxpt.utils.files import PathLike

# Each is a function of (model, path). The annotation of `model` is the interface that it needs.
FORMATS = {
    "word2vec": "jaxpt.formats.word2vec:write_word2vec",
    "word2vec-binary": "jaxpt.formats.word2vec:write_word2vec_binary",
    "glove": "jaxpt.formats.word2vec:write_glove",
    "fasttext": "jaxpt.formats.fasttext:write_fasttext",
    "hf": "jaxpt.formats.huggingface:write_huggingface",
    "elmo": "jaxpt.formats.elmo:write_elmo",
}
FOLDER_FORMATS = ("hf", "elmo")


def export(model: "Model", format: str, path: "PathLike") -> None:
    """Writes the whole model to `path`, or leaves `path` as it was."""
    from jaxpt.models import require

    require_choice("The format", format, FORMATS)
    write = pkgutil.resolve_name(FORMATS[format])
    write(require(model, typing.get_type_hints(write)["model"], f"The {format} format"), path)
