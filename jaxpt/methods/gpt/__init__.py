"""GPT-2: a left-to-right Transformer language model.

    loss = - mean over t of log P(token t | tokens before t)

Radford, Wu, Child, Luan, Amodei and Sutskever (2019), "Language Models are Unsupervised Multitask
Learners".
"""

from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import Model, require
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.data.corpus import Corpus
from jaxpt.data.subword_store import subword_store
from jaxpt.data.windows import Windows
from jaxpt.layers.basic import log_probabilities
from jaxpt.layers.transformer import ACTIVATIONS
from jaxpt.methods.gpt.language_model import GptLanguageModel
from jaxpt.methods.gpt.network import GptNetwork, gpt2_spec
from jaxpt.text.bpe import ByteBpe

_TOKENIZER = "tokenizer.json"


class Gpt(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.tokenizer = ByteBpe.from_bytes(assets[_TOKENIZER])

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        model = config.model
        if not config.data.train:
            raise UserError(
                "Say what to train on: data.train=FILE (or a folder, glob or tfds:NAME)."
            )
        require_range(config, "model.layers", "model.heads", "model.mlp_dim", at_least=1)
        require_range(config, "model.context", "data.length", at_least=2)
        require_range(config, "data.valid_limit", at_least=1)
        require_range(config, "tokenizer.vocab_size", at_least=257)
        shares = ("model.dropout", "model.attention_dropout", "data.valid_share")
        require_range(config, *shares, at_least=0, below=1)
        require_range(config, "model.norm_eps", above=0)
        require_choice("model.activation", model.activation, ACTIVATIONS)
        if model.dim % model.heads:
            raise UserError(f"model.heads={model.heads} must divide model.dim={model.dim}.")
        if config.init and config.tokenizer.source:
            raise UserError("init brings its own tokenizer. Leave out tokenizer.source.")
        if not config.init:
            require_range(config, "data.length", at_most=model.context)

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = Corpus(config.data.train, config.data.text_field)
        if config.data.valid:
            Corpus(config.data.valid, config.data.text_field)  # a fault shows before the long work
        context = config.model.context
        if pretrained.init is not None:
            init = require(pretrained.init, GptLanguageModel, "init")
            tokenizer = init.tokenizer
            for key in ("layers", "dim", "heads", "mlp_dim", "activation", "norm_eps"):
                config.model[key] = getattr(init.module.transformer.spec, key)
            config.model.context = init.context_length
        elif pretrained.tokenizer is not None:
            tokenizer = ByteBpe.from_folder(pretrained.tokenizer)
        else:
            tokenizer = ByteBpe.train(corpus.texts(), config.tokenizer.vocab_size)
        config.tokenizer.vocab_size = tokenizer.vocab_size
        config.model.mlp_dim = config.model.mlp_dim or 4 * config.model.dim
        config.data.length = config.data.length or min(context, config.model.context)
        require_range(config, "data.length", at_most=config.model.context)
        return {_TOKENIZER: tokenizer.to_bytes()}

    def dataset(self) -> Dataset:
        data = self.config.data

        def store(source: Any) -> Any:
            return subword_store(
                Corpus(source, data.text_field),
                self.tokenizer,
                blank_lines_end_documents=data.blank_lines_end_documents,
            )

        return Windows(self.config, store(data.train), store(data.valid) if data.valid else None)

    def build(self, rngs: nnx.Rngs) -> GptNetwork:
        settings = self.config.model.to_dict()
        context = settings.pop("context")
        spec = gpt2_spec(**settings)
        return GptNetwork(spec, self.tokenizer.vocab_size, context, self.config.precision, rngs)

    def loss(self, model: GptNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        logits = model.logits(model(batch["inputs"], context.keys))
        losses = -log_probabilities(logits, batch["targets"])
        return {"next_token": Term(losses.sum(where=batch["mask"]), batch["mask"].sum())}

    def publish(self, model: GptNetwork) -> Model:
        return GptLanguageModel(model, self.tokenizer)
