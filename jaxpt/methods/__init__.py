"""The pre-training methods. Each is imported only when a config names it."""

METHODS = {
    "word2vec": "jaxpt.methods.word2vec:Word2Vec",
    "glove": "jaxpt.methods.glove:Glove",
    "fasttext": "jaxpt.methods.fasttext:FastText",
    "bert": "jaxpt.methods.bert:Bert",
    "gpt": "jaxpt.methods.gpt:Gpt",
}

FEATURIZERS = {
    "vectors": "jaxpt.methods.static.featurizer:VectorFeaturizer",
    "bert": "jaxpt.methods.bert.featurizer:BertFeaturizer",
    "gpt": "jaxpt.methods.gpt.featurizer:GptFeaturizer",
    "stack": "jaxpt.methods.stack:StackFeaturizer",
}
