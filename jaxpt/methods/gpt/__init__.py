"""GPT, GPT-2 and GPT-3: left-to-right Transformer language models.

    loss = - mean over t of log P(token t | tokens before t)

Radford, Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
Pre-Training". Radford, Wu, Child, Luan, Amodei and Sutskever (2019), "Language Models are
Unsupervised Multitask Learners". Brown et al. (2020), "Language Models are Few-Shot Learners".
"""

import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.config import require_range
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.interfaces import require
from jaxpt.core.mesh import shard_count
from jaxpt.core.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.data.corpus import Corpus, require_corpus, training_corpus
from jaxpt.data.learnt import learnt_bpe
from jaxpt.data.mixture import Mixture
from jaxpt.data.ramp import BatchRamp
from jaxpt.data.subword_store import subword_store
from jaxpt.data.windows import Windows
from jaxpt.layers.transformer import ACTIVATIONS
from jaxpt.methods.gpt.language_model import GptLanguageModel
from jaxpt.methods.gpt.network import GptNetwork, gpt2_spec
from jaxpt.text.bpe import Bpe, ByteBpe, WordBpe
from jaxpt.text.stand_ins import stand_in_bpe

_TOKENIZER = "tokenizer.json"
_TOKENIZER_KINDS: dict[str, type[ByteBpe | WordBpe]] = {"bytes": ByteBpe, "words": WordBpe}
_ADDED_KEYS = {"pre_norm": True, "window": None}  # and what a config without them means


class Gpt(Method):
    newer_keys = MappingProxyType(
        {
            "model.pre_norm": True,
            "model.window": None,
            "tokenizer.kind": "bytes",
            "data.weights": [],
            "train.first_batch_size": None,
            "train.ramp_steps": 0,
        }
    )

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.tokenizer = Bpe.from_bytes(assets[_TOKENIZER])

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        model = config.model
        require_corpus(config.data.train)
        require_range(config, "model.layers", "model.heads", "model.mlp_dim", at_least=1)
        require_range(config, "model.context", "data.length", at_least=2)
        require_range(config, "data.valid_limit", "model.window", at_least=1)
        require_range(config, "train.first_batch_size", at_least=1)
        require_range(config, "train.ramp_steps", at_least=0)
        if config.train.get("ramp_steps") and not config.train.first_batch_size:
            raise UserError(
                "train.ramp_steps needs the size to start from: train.first_batch_size."
            )
        _check_weights(config.data)
        require_choice("tokenizer.kind", config.tokenizer.get("kind", "bytes"), _TOKENIZER_KINDS)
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
        corpus = training_corpus(config.data)
        kind = _TOKENIZER_KINDS[config.tokenizer.get("kind", "bytes")]
        return _settle(config, pretrained, lambda size: learnt_bpe(corpus, size, kind))

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        return _settle(config, pretrained, stand_in_bpe)

    def stand_in_batch(self) -> Batch:
        shape = (self.config.train.batch_size, self.config.data.length)
        ids = jax.ShapeDtypeStruct(shape, np.int32)
        return {"inputs": ids, "targets": ids, "mask": jax.ShapeDtypeStruct(shape, bool)}

    def _ramp(self) -> BatchRamp:
        train, mesh = self.config.train, jax.sharding.get_abstract_mesh()
        first = train.get("first_batch_size") or train.batch_size
        ramp = BatchRamp(first, train.batch_size, train.get("ramp_steps", 0))
        shards = 1 if mesh.empty else shard_count(mesh, "batch")
        if ramp.steps and first < train.batch_size and first % shards:
            raise UserError(
                f"The ramp's first batch of {first} does not divide among {shards} devices. "
                f"train.first_batch_size={first + -first % shards} would work."
            )
        return ramp

    def dataset(self) -> Dataset:
        data, ramp = self.config.data, self._ramp()

        def store(source: Any) -> Any:
            return subword_store(
                Corpus(source, data.text_field),
                self.tokenizer,
                blank_lines_end_documents=data.blank_lines_end_documents,
            )

        weights = data.get("weights") or (1,)
        sources = data.train if len(weights) > 1 else [data.train]
        valid = store(data.valid) if data.valid else None
        parts = [Windows(self.config, store(source), valid) for source in sources]
        return Mixture(self.config, parts, weights, ramp)

    def build(self, rngs: nnx.Rngs) -> GptNetwork:
        settings = self.config.model.to_dict()
        context = settings.pop("context")
        spec = gpt2_spec(**settings)
        return GptNetwork(spec, self.tokenizer.vocab_size, context, self.config.precision, rngs)

    def loss(self, model: GptNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        states = model(batch["inputs"], context.keys)
        return {"next_token": model.loss(states, batch["targets"], batch["mask"])}

    def publish(self, model: GptNetwork) -> GptLanguageModel:
        return GptLanguageModel(model, self.tokenizer)


def _check_weights(data: ConfigDict) -> None:
    weights = data.get("weights") or ()
    sources = len(data.train) if isinstance(data.train, list | tuple) else 1
    if weights and len(weights) != sources:
        raise UserError(
            f"data.weights has {len(weights)} weight(s) for the {sources} source(s) of data.train. "
            "Give one for each, as in data.train=[web.txt,books.txt] data.weights=[3,1]."
        )
    if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights):
        raise UserError(f"data.weights must be numbers above 0, not {list(weights)}.")


def _settle(
    config: ConfigDict, pretrained: Pretrained, new_tokenizer: Callable[[int], Bpe]
) -> Assets:
    """Chooses the tokenizer, and fills in the keys that follow from it and from `init`."""
    context = config.model.context
    if pretrained.init is not None:
        init = require(pretrained.init, GptLanguageModel, "init")
        tokenizer, spec = init.tokenizer, init.module.transformer.spec
        for key in ("layers", "dim", "heads", "mlp_dim", "activation", "norm_eps", *_ADDED_KEYS):
            if key in config.model:
                config.model[key] = getattr(spec, key)
            elif getattr(spec, key) != _ADDED_KEYS[key]:
                raise UserError(f"init has a model.{key} of its own. Add that key to the config.")
        config.model.context = init.context_length
    elif pretrained.tokenizer is not None:
        tokenizer = Bpe.from_folder(pretrained.tokenizer)
    else:
        tokenizer = new_tokenizer(config.tokenizer.vocab_size)
    config.tokenizer.vocab_size = tokenizer.vocab_size
    config.model.mlp_dim = config.model.mlp_dim or 4 * config.model.dim
    config.data.length = config.data.length or min(context, config.model.context)
    require_range(config, "data.length", at_most=config.model.context)
    return {_TOKENIZER: tokenizer.to_bytes()}
