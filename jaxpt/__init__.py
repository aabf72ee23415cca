"""NLP pre-training, from word2vec to GPT, behind one JAX runner.

The names in `__all__` are the public API. Submodules are internal and may change.
"""

import importlib
from typing import Any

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
