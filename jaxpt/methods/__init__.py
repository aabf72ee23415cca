"""The pre-training methods. Each is imported only when a config names it."""

METHODS = {
    "word2vec": "jaxpt.methods.word2vec:Word2Vec",
    "glove": "jaxpt.methods.glove:Glove",
    "fasttext": "jaxpt.methods.fasttext:FastText",
    "cove": "jaxpt.methods.cove:Cove",
    "elmo": "jaxpt.methods.elmo:Elmo",
    "flair": "jaxpt.methods.flair:Flair",
    "transformer": "jaxpt.methods.transformer:Transformer",
    "bert": "jaxpt.methods.bert:Bert",
    "gpt": "jaxpt.methods.gpt:Gpt",
}

FEATURIZERS = {
    "vectors": "jaxpt.methods.embeddings:VectorFeaturizer",
    "cove": "jaxpt.methods.cove:CoveFeaturizer",
    "elmo": "jaxpt.methods.elmo:ElmoFeaturizer",
    "flair": "jaxpt.methods.flair:FlairFeaturizer",
    "transformer": "jaxpt.methods.transformer:TransformerFeaturizer",
    "bert": "jaxpt.methods.bert:BertFeaturizer",
    "gpt": "jaxpt.methods.gpt:GptFeaturizer",
    "outside": "jaxpt.methods.outside:OutsideFeaturizer",
    "stack": "jaxpt.methods.stack:StackFeaturizer",
}
