"""A subword tokenizer of either kind as a folder, in the form that transformers reads too."""

import json
from typing import Any

from jaxpt.text.bpe import Bpe, WordBpe
from jaxpt.text.wordpiece import WordPiece
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, read_json

FILES = _WHOLE, _CONFIG = "tokenizer.json", "tokenizer_config.json"


def tokenizer_files(tokenizer: WordPiece | Bpe, **settings: Any) -> dict[str, bytes]:
    if isinstance(tokenizer, WordPiece):
        settings |= {"tokenizer_class": "BertTokenizer", **tokenizer.settings()}
    else:
        name = "OpenAIGPTTokenizer" if isinstance(tokenizer, WordBpe) else "GPT2Tokenizer"
        settings |= {"tokenizer_class": name}
    return {_WHOLE: tokenizer.to_bytes(), _CONFIG: json.dumps(settings, indent=2).encode()}


def stated_length(path: PathLike, context: int) -> int | None:
    """Where the tokenizer truncates, if short of the context. No limit is written as 10³⁰."""
    file = as_path(path) / _CONFIG
    length = read_json(file).get("model_max_length") if file.exists() else None
    return length if isinstance(length, int) and 0 < length < context else None


def read_tokenizer(path: PathLike) -> WordPiece | Bpe:
    folder = as_path(path)
    if (folder / _WHOLE).exists():
        # Older files do not name their kind, but only BPE has merges.
        model = read_json(folder / _WHOLE).get("model")
        is_bpe = isinstance(model, dict) and "merges" in model
    elif not (is_bpe := (folder / "merges.txt").exists()) and not (folder / "vocab.txt").exists():
        raise UserError(
            f"{path} holds no subword tokenizer. Give a BERT or a GPT, or a folder made by "
            "`jaxpt tokenizer train`."
        )
    return Bpe.from_folder(folder) if is_bpe else WordPiece.from_folder(folder)
