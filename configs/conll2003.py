"""English named entities of CoNLL-2003 (Tjong Kim Sang and De Meulder, 2003), for any encoder.

    jaxpt train conll2003 --workdir runs/ner init=google-bert/bert-base-cased

BERT's paper reports a test F1 of 92.4, with whole documents as context; here each sentence is read
alone. The other variants learn the files' other columns.
"""

from ml_collections import ConfigDict

from jaxpt.tasks.tag.config import tag_config

VARIANTS = {"ner": None, "chunk": 3, "pos": 2}  # the column


def get_config(variant: str = "ner") -> ConfigDict:
    config = tag_config()
    config.data.update(
        train="conll2003:train", valid="conll2003:valid", tag_column=VARIANTS[variant]
    )
    return config
