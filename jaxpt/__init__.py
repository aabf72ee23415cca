"""NLP pre-training, from word2vec to GPT, behind one JAX runner.

The names in `__all__` are the public API. Submodules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from jaxpt.core.config import base_config as base_config
    from jaxpt.core.encoder import Encoder as Encoder
    from jaxpt.core.errors import Diverged as Diverged
    from jaxpt.core.errors import Interrupted as Interrupted
    from jaxpt.core.errors import UserError as UserError
    from jaxpt.core.interfaces import LanguageModel as LanguageModel
    from jaxpt.core.interfaces import Model as Model
    from jaxpt.core.interfaces import Translator as Translator
    from jaxpt.core.method import Dataset as Dataset
    from jaxpt.core.method import Method as Method
    from jaxpt.core.method import Term as Term
    from jaxpt.core.presets import load_config as load_config
    from jaxpt.core.weights import Carry as Carry
    from jaxpt.core.word_vectors import WordVectors as WordVectors
    from jaxpt.data.corpus import Corpus as Corpus
    from jaxpt.evaluation import evaluate as evaluate
    from jaxpt.evaluation.harness import harness_model as harness_model
    from jaxpt.evaluation.prompted.task import PromptTask as PromptTask
    from jaxpt.loading import load as load
    from jaxpt.methods.bert import Bert as Bert
    from jaxpt.methods.gpt import Gpt as Gpt
    from jaxpt.methods.outside import EncoderMethod as EncoderMethod
    from jaxpt.studies.tables.declared import Cell as Cell
    from jaxpt.studies.tables.declared import Run as Run
    from jaxpt.studies.tables.declared import Table as Table
    from jaxpt.training.runner import train as train

# Imported on first use, so that `jaxpt --help` does not wait for JAX.
_HOMES = {
    "load": "jaxpt.loading",
    "train": "jaxpt.training.runner",
    "evaluate": "jaxpt.evaluation",
    "PromptTask": "jaxpt.evaluation.prompted.task",
    "harness_model": "jaxpt.evaluation.harness",
    "load_config": "jaxpt.core.presets",
    "base_config": "jaxpt.core.config",
    "Model": "jaxpt.core.interfaces",
    "LanguageModel": "jaxpt.core.interfaces",
    "WordVectors": "jaxpt.core.word_vectors",
    "Encoder": "jaxpt.core.encoder",
    "Translator": "jaxpt.core.interfaces",
    "Corpus": "jaxpt.data.corpus",
    "Method": "jaxpt.core.method",
    "EncoderMethod": "jaxpt.methods.outside",
    "Bert": "jaxpt.methods.bert",
    "Gpt": "jaxpt.methods.gpt",
    "Dataset": "jaxpt.core.method",
    "Term": "jaxpt.core.method",
    "Carry": "jaxpt.core.weights",
    "Table": "jaxpt.studies.tables.declared",
    "Cell": "jaxpt.studies.tables.declared",
    "Run": "jaxpt.studies.tables.declared",
    "UserError": "jaxpt.core.errors",
    "Diverged": "jaxpt.core.errors",
    "Interrupted": "jaxpt.core.errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxpt' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
