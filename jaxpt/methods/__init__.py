"""The pre-training methods. Each is imported only when a config names it."""

METHODS = {
    "word2vec": "jaxpt.methods.word2vec:Word2Vec",
    "glove": "jaxpt.methods.glove:Glove",
    "gpt": "jaxpt.methods.gpt:Gpt",
}

FEATURIZERS: dict[str, str] = {}
