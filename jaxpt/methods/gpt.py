"""GPT, GPT-2 and GPT-3: left-to-right Transformer language models.

    loss = - mean over t of log P(token t | tokens before t)

Radford, Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
Pre-Training". Radford, Wu, Child, Luan, Amodei and Sutskever (2019), "Language Models are
Unsupervised Multitask Learners". Brown et al. (2020), "Language Models are Few-Shot Learners".
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from jaxpt.config import require_range
from jaxpt.data.corpus import Corpus, training_corpus
from jaxpt.data.datasets import BatchRamp, Mixture, Windows
from jaxpt.data.store import subword_store, trained_bpe
from jaxpt.encoder import Encoder, Featurizer, Packed, States, Text, Tokens, joined_spans
from jaxpt.inference.decoding import BeamSearch, check_generation, make_sampler
from jaxpt.inference.generate import Draft, Writer
from jaxpt.inference.scoring import Request, Scores, score
from jaxpt.layers.basic import (
    Keys,
    LayerNorm,
    TokenEmbedding,
    dropout,
    fold,
    log_probabilities,
    normal_param,
)
from jaxpt.layers.kv_cache import separate_blocks
from jaxpt.layers.transformer import Block, Transformer, TransformerSpec
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.models import (
    Attending,
    AttentionMap,
    LanguageModel,
    as_list,
    require,
    rolling_windows,
    stop_strings,
    window_and_stride,
)
from jaxpt.sharding import constrain, shard_count
from jaxpt.text.bpe import Bpe, ByteBpe, WordBpe, dummy_bpe
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields

# The GPTs' network: learned positions, causal blocks and a tied output matrix.
#
# GPT normalises after each sum. GPT-2 and GPT-3 normalise before each branch, and once at the top.


def gpt2_spec(*, layers: int, pre_norm: bool = True, **settings: Any) -> TransformerSpec:
    """Without `pre_norm` it is GPT's, and with a `window` GPT-3's."""
    # GPT-2 scales by 1/√N over N residual branches, and each layer has two.
    scale = (2 * layers) ** -0.5 if pre_norm else 1.0
    return TransformerSpec(
        layers=layers, causal=True, pre_norm=pre_norm, residual_init_scale=scale, **settings
    )


class GptNetwork(nnx.Module):
    def __init__(
        self, spec: TransformerSpec, vocab_size: int, context: int, dtype: str, rngs: nnx.Rngs
    ) -> None:
        self.tokens = TokenEmbedding(vocab_size, spec.dim, spec.init_deviation, rngs)
        deviation = 0.01 if spec.pre_norm else spec.init_deviation
        self.positions = normal_param(rngs, (context, spec.dim), deviation, (None, "embed"))
        self.transformer = Transformer(spec, rngs)
        self.final_norm = LayerNorm(spec.dim, spec.norm_eps) if spec.pre_norm else None
        self.context, self.dtype = context, dtype

    def __call__(self, ids: jax.Array, keys: Keys = None) -> jax.Array:
        """(batch, length) ids to (batch, length, dim) states. Padding goes on the right."""
        return self.states(self.tokens(ids), keys)[0]

    def states(self, tokens: jax.Array, keys: Keys) -> tuple[jax.Array, jax.Array]:
        """From embedded tokens: the top layer's states, and every layer's, the input's first."""
        x = (tokens + self.positions[: tokens.shape[1]]).astype(self.dtype)
        x = dropout(constrain(x, "batch"), self.transformer.spec.dropout, fold(keys, 0))
        last, layers = self.transformer(x, keys=fold(keys, 1))
        top = self.finish(last)
        return top, jnp.concatenate([x[None], layers[:-1], top[None]])

    def embed(self, ids: jax.Array, positions: ArrayLike) -> jax.Array:
        """The first block's input, for tokens at any positions."""
        return (self.tokens(ids) + self.positions[...][positions]).astype(self.dtype)

    def finish(self, x: jax.Array) -> jax.Array:
        """From the last block's output to the top states."""
        return x if self.final_norm is None else self.final_norm(x)

    def loss(self, states: jax.Array, targets: jax.Array, scored: jax.Array) -> Term:
        losses = -log_probabilities(self.logits(states), targets)
        return Term(losses.sum(where=scored), scored.sum())

    def logits(self, states: jax.Array) -> jax.Array:
        return self.tokens.logits(states)


# A GPT as an encoder: [start] text [end], or [start] text [delimiter] text [end].
#
#     loss = the task's loss + λ · the language model's loss on the task's text
#
# The three markers are new embeddings, and the state at the end stands for the whole. Radford,
# Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
# Pre-Training".


_FORMAT = 1
_START, _DELIMITER, _END = -1, -2, -3  # negative ids count from the end of `markers`
_DROPOUT = 0.1
_PAPERS_TASKS = ("classify", "multiple_choice")


class MarkedGptNetwork(GptNetwork):
    def __init__(
        self, spec: TransformerSpec, vocab_size: int, context: int, dtype: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec, vocab_size, context, dtype, rngs)
        self.markers = normal_param(rngs, (3, spec.dim), spec.init_deviation, (None, "embed"))


def first_markers(network: GptNetwork, tokenizer: Bpe) -> jax.Array:
    """Embeddings that the model can read untrained, as a frozen one must; the paper draws them.

    The start is the end-of-text token, which opens every document in pre-training. The other two
    are the mean token, which leaves their states to the context.
    """
    table = network.tokens.embedding[: tokenizer.vocab_size]
    return jnp.stack([table.mean(0), table.mean(0), table[tokenizer.end_of_text]])


class GptFeaturizer(Featurizer):
    name = "gpt"
    max_positions: int

    def __init__(self, spec: TransformerSpec, context: int, tokenizer: Bpe) -> None:
        self.spec = dataclasses.replace(spec, dropout=_DROPOUT, attention_dropout=_DROPOUT)
        self.tokenizer = tokenizer
        self.dim, self.layer_count, self.max_positions = spec.dim, spec.layers + 1, context

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        return {
            "encoder.frozen": False,
            "encoder.max_length": min(self.max_positions, 512),
            "encoder.auxiliary_weight": 0.5 if task in _PAPERS_TASKS else 0.0,
            "encoder.both_orders": True,
            "head.kind": "linear",
            "head.dropout": _DROPOUT,
            "train.batch_size": 32,
            "train.epochs": 3,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 6.25e-5,
            "optimizer.weight_decay": 0.01,
            "optimizer.clip_norm": 1.0,
            "schedule.name": "linear",
            "schedule.warmup": 0.002,
        }

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        return [self._running(t) if isinstance(t, str) else self._word_by_word(t) for t in texts]

    def _running(self, text: str) -> Tokens:
        encoding = self.tokenizer.aligned(text)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        return Tokens(
            np.array(encoding.ids, np.int32), spans, np.array(encoding.word_ids, np.int32)
        )

    def _word_by_word(self, words: Sequence[str]) -> Tokens:
        # A word takes the space before it. An empty one is that space, even at the start.
        pieces = [word if word and not index else f" {word}" for index, word in enumerate(words)]
        encoding = self.tokenizer.aligned(pieces)
        owners = np.array(encoding.word_ids, np.int32)
        stops = np.array(joined_spans(words), np.int32).reshape(-1, 2)[:, 1]
        starts = stops - np.array([len(piece) for piece in pieces], np.int32)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2) + starts[owners, None]
        # GPT's tokenizer drops a word of only spaces or controls, but every word needs a unit.
        dropped = np.setdiff1d(np.arange(len(words)), owners)
        places = np.searchsorted(owners, dropped)
        ids = np.insert(np.array(encoding.ids, np.int32), places, self.tokenizer.end_of_text)
        spans = np.insert(spans, places, np.stack([starts, stops], 1)[dropped], axis=0)
        return Tokens(ids, np.maximum(spans, 0), np.insert(owners, places, dropped))

    def word_tokens(self, text: Tokens) -> np.ndarray:
        """Only a word's last unit has read all of it."""
        return np.flatnonzero(np.diff(text.words, append=-1))

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        rest: list[Any] = [] if second is None else [[_DELIMITER], second.values]
        ids = np.concatenate([[_START], first.values, *rest, [_END]], dtype=np.int32)
        return Packed({"ids": ids}, len(ids), (1,) if second is None else (1, len(first) + 2))

    def build_network(self, rngs: nnx.Rngs, precision: str) -> MarkedGptNetwork:
        vocab_size = self.tokenizer.vocab_size
        return MarkedGptNetwork(self.spec, vocab_size, self.max_positions, precision, rngs)

    def encoder_states(
        self, network: MarkedGptNetwork, batch: Batch, keys: jax.Array | None
    ) -> States:
        ids = batch["ids"]
        marked = network.markers[...][jnp.minimum(ids, _START)]
        tokens = jnp.where(ids[..., None] < 0, marked, network.tokens(ids))
        top, layers = network.states(tokens, keys)
        # The markers are not in the output vocabulary, so they are read but never predicted.
        targets = ids[:, 1:]
        scored = (targets >= 0) & (jnp.arange(1, ids.shape[1]) < batch["length"][:, None])
        language_model = network.loss(top[:, :-1], targets, scored)
        pooled = top[jnp.arange(len(ids)), batch["length"] - 1]
        return States(top, layers, pooled, {"next_token": language_model})

    def spec_assets(self) -> Assets:
        spec, context = dataclasses.asdict(self.spec), self.max_positions
        return {
            "gpt.json": store_fields(_FORMAT, spec=spec, context=context),
            "tokenizer.json": self.tokenizer.to_bytes(),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("gpt.json", b""), "GPT's description", _FORMAT) as fields:
            tokenizer = Bpe.from_bytes(assets["tokenizer.json"])
            return cls(TransformerSpec(**fields["spec"]), fields["context"], tokenizer)


_STEPS_BETWEEN_STOP_CHECKS = 4


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(network: GptNetwork, ids: jax.Array) -> jax.Array:
    x = network.embed(ids[None], np.arange(len(ids)))
    return constrain(network.transformer.attention_maps(x)["self"][:, 0])


class GptLanguageModel(LanguageModel, Encoder, Attending):
    description = "a GPT language model"

    def __init__(self, network: GptNetwork, tokenizer: Bpe) -> None:
        super().__init__(network)
        self.tokenizer = tokenizer
        self.context_length = network.context

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        return separate_blocks(self.module.transformer)

    def featurizer(self) -> GptFeaturizer:
        return GptFeaturizer(self.module.transformer.spec, self.context_length, self.tokenizer)

    def encoder_weights(self) -> Mapping[str, Any]:
        return {**self.weights(), "markers": first_markers(self.module, self.tokenizer)}

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text), np.int32)

    def _encode_context(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text) or [self.tokenizer.end_of_text], np.int32)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self.tokenizer.encode(text)) for text in as_list(texts)]

    def attention(self, text: str) -> dict[str, AttentionMap]:
        ids = self._encode(text)
        if not 1 <= len(ids) <= self.context_length:
            raise UserError(
                f"The text has {len(ids):,} tokens. Give from 1 to {self.context_length:,}."
            )
        tokens = [self.tokenizer.decode([token]) for token in ids]
        return {"self": AttentionMap(np.asarray(_attention(self.module, ids)), tokens, tokens)}

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """The two texts are tokenised apart, once the context's last spaces have moved across.

        A context that is too long loses its beginning.
        """
        return [(float(logs.sum()), bool(greedy.all())) for logs, greedy in self._score(pairs)]

    def token_loglikelihoods(
        self, pairs: Sequence[tuple[str, str]]
    ) -> list[list[tuple[float, bool]]]:
        scores = self._score(pairs)
        return [list(zip(logs.tolist(), greedy.tolist(), strict=True)) for logs, greedy in scores]

    def _score(self, pairs: Sequence[tuple[str, str]]) -> list[Scores]:
        requests, encode_context = [], functools.lru_cache(self._encode_context)
        for context, continuation in pairs:
            trimmed = context.rstrip(" ") if continuation else context
            scored = self._encode(context[len(trimmed) :] + continuation)
            if len(scored) > self.context_length:
                raise UserError(
                    f"A continuation of {len(scored):,} tokens is longer than the model's context "
                    f"of {self.context_length:,}. Use rolling_loglikelihood for long texts."
                )
            tokens = np.append(encode_context(trimmed)[-self.context_length :], scored)
            requests.append(Request(tokens[-self.context_length - 1 :], len(scored)))
        return score(self.module, self._blocks, requests)

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        window, stride = window_and_stride(window, stride, self.context_length)
        requests, owners = [], []
        for owner, tokens in enumerate(map(self._encode, as_list(texts))):
            for part, scored in rolling_windows(len(tokens), window, stride):
                requests.append(Request(tokens[part], scored))
                owners.append(owner)
        totals = [(0.0, 0)] * len(as_list(texts))
        scores = score(self.module, self._blocks, requests)
        for owner, (logs, _) in zip(owners, scores, strict=True):
            totals[owner] = totals[owner][0] + float(logs.sum()), totals[owner][1] + len(logs)
        return totals

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: Sequence[str] = (),
        beams: int = 1,
        length_penalty: float = 0.6,
    ) -> list[str]:
        """A continuation ends at end-of-text. Past the context length, the window slides."""
        sampler, search = make_sampler(temperature, top_k, top_p), BeamSearch(beams, length_penalty)
        check_generation(max_new_tokens, sampler, search)
        writer, drafts = self._writer(max_new_tokens, stop), self._drafts(as_list(prompts), seed)
        ends = writer.ending_tokens() if beams > 1 else None
        with progress("Generating", len(drafts)) as bar:
            for batch in writer.batches(drafts, beams):
                if ends is not None:
                    writer.search(batch, search, ends)
                else:
                    steps = _STEPS_BETWEEN_STOP_CHECKS if stop else max_new_tokens
                    for _ in writer.sample(batch, sampler, steps):
                        bar.advance(0)
                bar.advance(len(batch))
        return [draft.text for draft in drafts]

    def stream(self, prompt: str, max_new_tokens: int = 20, **options: Any) -> Iterator[str]:
        """Token by token, except that beam search knows its text only at the end."""
        sampling = ("temperature", "top_k", "top_p")
        others = options.keys() - {*sampling, "seed", "stop", "beams", "length_penalty"}
        if others or options.get("beams", 1) != 1 or max_new_tokens < 1:
            yield from super().stream(prompt, max_new_tokens, **options)
            return
        writer = self._writer(max_new_tokens, options.get("stop", ()))
        drafts, shown = self._drafts([prompt], options.get("seed", 0)), 0
        for _ in writer.sample(drafts, make_sampler(*map(options.get, sampling)), steps=1):
            if piece := writer.settled(drafts[0])[shown:]:
                shown += len(piece)
                yield piece

    def _writer(self, max_new_tokens: int, stop: Sequence[str]) -> Writer:
        return Writer(self.module, self._blocks, self.tokenizer, max_new_tokens, stop_strings(stop))

    def _drafts(self, prompts: Sequence[str], seed: int) -> list[Draft]:
        return [
            Draft(prompt, self._encode_context(prompt), (seed % 2**32, index))
            for index, prompt in enumerate(prompts)
        ]


_TOKENIZER = "tokenizer.json"
_TOKENIZER_KINDS: dict[str, type[ByteBpe | WordBpe]] = {"bytes": ByteBpe, "words": WordBpe}
_ADDED_KEYS = {"pre_norm": True, "window": None}  # and what a config without them means


class Gpt(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.tokenizer = Bpe.from_bytes(assets[_TOKENIZER])

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = training_corpus(config.data)
        kind = _TOKENIZER_KINDS[config.tokenizer.get("kind", "bytes")]
        return _settle(config, pretrained, lambda size: trained_bpe(corpus, size, kind))

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        return _settle(config, pretrained, dummy_bpe)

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
