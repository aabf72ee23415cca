"""BERT: a bidirectional Transformer that restores masked tokens and judges pairs of passages.

    loss = - mean over chosen t of log P(token t | the corrupted pair)
           - mean over pairs of log P(whether the second passage follows the first)

Devlin, Chang, Lee and Toutanova (2019), "BERT: Pre-training of Deep Bidirectional Transformers for
Language Understanding". The network is in bert_network.py, and the batches are made in
bert_batches.py. RoBERTa, XLM-R and DistilBERT are this method, with the first term alone.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from ml_collections import ConfigDict

from jaxpt.data.corpus import dummy_text
from jaxpt.data.labelled import read_texts
from jaxpt.data.store import trained_wordpiece, wordpiece_store
from jaxpt.encoder import (
    BaseEncoderMethod,
    Encoder,
    EncoderMethod,
    LinearHead,
    Packed,
    States,
    Text,
    Tokens,
    refuse_bypass,
)
from jaxpt.inference.masked import at_each_place, first_of_each
from jaxpt.layers import pooling
from jaxpt.layers.basic import argmax, log_probabilities
from jaxpt.layers.cross_entropy import fused_sums, z_loss
from jaxpt.layers.packing import Packing
from jaxpt.layers.transformer import is_stock
from jaxpt.method import (
    Assets,
    Batch,
    Context,
    Dataset,
    Method,
    Pretrained,
    Term,
    fastest_logits,
    fused_head,
    note_another_method,
    offers,
    outputs_differ,
    require_logit_scale,
    require_methods,
    require_shapes,
)
from jaxpt.methods.bert_batches import MaskedPairs
from jaxpt.methods.bert_network import (
    ROBERTAS,
    BertEncoder,
    BertNetwork,
    all_states,
    pooled_states,
    states_at,
    top_states,
)
from jaxpt.methods.configs import BertConfig, BertSpec
from jaxpt.models import Attending, AttentionMap, MaskedModel, Model, Predictor, as_list
from jaxpt.optimizers.mup import Mup
from jaxpt.sharding import AbstractModel, constrain, weights_of
from jaxpt.text.framed import FramedTokenizer
from jaxpt.text.wordpiece import dummy_wordpiece
from jaxpt.utils.errors import UserError
from jaxpt.utils.spool import in_groups

NO_WORD_HEAD_FILE = "no-word-head.txt"  # among the assets of a model that was imported without one
_CANDIDATES = 5
_LINES_PER_GROUP = 512
_BASE_DIM = 768
# positions, batch size, learning rate, epochs, dropout before the head
_RECIPES = {
    "classify": (128, 32, 2e-5, 3.0, 0.1),
    "tag": (512, 32, 5e-5, 3.0, 0.1),
    "span": (384, 12, 3e-5, 2.0, 0.0),
    "multiple_choice": (512, 16, 2e-5, 3.0, 0.1),
}


def _loss_and_accuracy(
    name: str, logits: jax.Array, targets: jax.Array, loss_mask: jax.Array
) -> dict[str, Term]:
    losses, right = -log_probabilities(logits, targets), argmax(logits) == targets
    return _terms(name, losses.sum(where=loss_mask), right.sum(where=loss_mask), loss_mask.sum())


def _terms(name: str, loss: jax.Array, hits: jax.Array, count: jax.Array) -> dict[str, Term]:
    return {name: Term(loss, count), f"{name}_accuracy": Term(hits, count, weight=0.0)}


class Bert(EncoderMethod):
    """A masked language model. A subclass's `build` may return any NNX module with these:

    - `__call__(ids, mask, keys)`, from (batch, length) ids to (batch, length, dim) states. `mask`
      is true at real tokens, and the padding after them must not change their states;
    - `logits(states)`, from states at any number of positions to (batch, positions, vocabulary).

    It may also offer:

    - a keyword `segments` in `__call__`: 0 in the first text of a pair, and 1 in the second;
    - `pool(states, mask)`, one vector per row. The default is the mean of the states;
    - `sentence_head(pooled)`, two logits, of which the first says that the second text follows;
    - `hidden_states(ids, mask, keys)`, a list of each layer's states, the top one last;
    - `attention_maps(ids, mask)`, as (layers, batch, heads, queries, keys);
    - `output_layer(states)`, an `OutputLayer` and the states that it reads, for the fused loss;
    - `cross_entropy(states, targets)`, a fused form of each target's loss under `logits`;
    - `without_heads()`, the part that tasks keep, which is called as the whole is.

    The last five are ignored once the method that they stand in for is overridden.

    A batch has `ids`, `segments`, `length` and `follows`; and the chosen `positions`, their
    original `targets`, and which of these are `scored`.
    """

    config_class = BertConfig
    config: BertConfig

    def __init__(self, config: BertConfig | ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.max_positions = self.config.model.context

    @functools.cached_property
    def tokenizer(self) -> FramedTokenizer:
        """It has `vocab_size`, `pieces`, `encode(text)`, and special tokens' ids such as `mask`."""
        return FramedTokenizer.from_assets(self.assets)

    @functools.cached_property
    def truncates_left(self) -> bool:  # type: ignore[override]
        return self.tokenizer.truncates_left

    @property
    def mup(self) -> Mup:
        return Mup.of(self.config.model)

    def build(self, rngs: nnx.Rngs) -> Any:
        config, words = self.config, NO_WORD_HEAD_FILE not in self.assets
        encoder = BertEncoder(config.model, self.tokenizer.vocab_size, config.precision, rngs)
        return BertNetwork(encoder, rngs, words=words, next_sentence=config.objective.next_sentence)

    def steps_alike(self, total_steps: int, other_total: int) -> int:
        data, totals = self.config.data, (total_steps, other_total)
        if data.final_length == data.length or data.final_share == 1:
            return min(totals)
        return min(total - round(data.final_share * total) for total in totals)

    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        spec, targets, loss_mask = self.config.model, batch["targets"], batch["scored"]
        states = top_states(model, batch, context.keys, spec.context)
        chosen = states_at(states, batch["positions"])
        name = "next_token" if spec.left_to_right else "masked_token"
        # A network's own fused loss gives no accuracy, so then only validation has one.
        z_weight, is_training = context.z_weight, context.keys is not None
        if is_training and z_weight is None and offers(model, "cross_entropy", over="logits"):
            losses = model.cross_entropy(chosen, targets)
            terms = {name: Term(losses.sum(where=loss_mask), loss_mask.sum())}
        elif head := fused_head(model, chosen):
            loss, hits, z = fused_sums(*head, targets, loss_mask, z_weight)
            terms = _terms(name, loss, hits, count := loss_mask.sum()) | context.z_terms(z, count)
        else:
            logits = fastest_logits(model, chosen)
            terms = _loss_and_accuracy(name, logits, targets, loss_mask)
            if z_weight is not None:
                terms |= context.z_terms(z_loss(logits, loss_mask), loss_mask.sum())
        if self.config.objective.next_sentence:
            logits = model.sentence_head(pooled_states(model, states, batch["length"]))
            labels = 1 - batch["follows"]  # in the published models, 0 means that it follows
            terms |= _loss_and_accuracy("next_sentence", logits, labels, batch["length"] > 0)
        return terms

    def activations(self, model: Any, batch: Batch) -> dict[str, jax.Array]:
        states = all_states(model, batch, None, self.config.model.context)
        found = {f"layer {index}": layer for index, layer in enumerate(states.layers[:-1])}
        found |= {"top": states.top, "logits": model.logits(states.top)}
        if self.config.objective.next_sentence:
            found["next-sentence logits"] = model.sentence_head(states.pooled)
        return found

    def dataset(self) -> Dataset:
        def pairs(train: Any, valid: Any) -> Dataset:
            stores = (text and wordpiece_store(text, self.tokenizer) for text in (train, valid))
            return MaskedPairs(self.config, self.tokenizer, *stores)

        return self.mixture(pairs)

    @classmethod
    def resolve(cls, config: BertConfig, pretrained: Pretrained) -> tuple[BertConfig, Assets]:
        """Chooses or trains the tokenizer, and takes the sizes of `init`."""
        spec, data, settings = config.model, config.data, config.tokenizer
        corpus = pretrained.training_text(config)
        inherited = {}
        if (init := pretrained.init) is not None:
            method = init.as_encoder()[0] if isinstance(init, Encoder) else None
            if not isinstance(method, Bert):
                raise UserError(f"init needs a BERT model, not {init.description}.")
            note_another_method(cls, method)
            spec = spec.sized_as(method.config.model, "local_init", "left_to_right")
            tokenizer = method.tokenizer
            inherited = {n: method.assets[n] for n in pooling.FILES if n in method.assets}
        elif pretrained.tokenizer is not None:
            tokenizer = FramedTokenizer.from_folder(pretrained.tokenizer)
        elif corpus is None:
            tokenizer = dummy_wordpiece(settings.vocab_size)
        else:
            tokenizer = trained_wordpiece(
                corpus, settings.vocab_size, lowercase=settings.lowercase, sampled=settings.sample
            )
        if init is None:
            spec = _as_its_family(spec, tokenizer)
        final_length = data.final_length or max(config.model.context, data.length)
        keys = {
            "model": spec.replace({"mlp_dim": spec.mlp_dim or 4 * spec.dim}),
            "tokenizer.vocab_size": tokenizer.vocab_size,
            "tokenizer.lowercase": tokenizer.lowercase,
            "objective.next_sentence": config.objective.next_sentence and spec.family == "bert",
            "data.length": min(data.length, spec.context),
            "data.final_length": min(final_length, spec.context),
        }
        config, assets = config.replace(keys), tokenizer.to_assets() | inherited
        if cls is not Bert and config.objective.next_sentence:
            built = AbstractModel(cls(config, assets).build)
            if getattr(built.merge(built.abstract()), "sentence_head", None) is None:
                config = config.replace({"objective.next_sentence": False})
        return config, assets

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The encoder, and the pre-training heads that `init` still has."""
        assert isinstance(init, Encoder)
        return self.matching_weights(pretraining_weights(init))

    def stand_in_batch(self) -> Batch:
        return Method.stand_in_batch(
            self.with_keys({"data.train": dummy_text(), "data.valid": None})
        )

    def stand_in_tokens(self) -> int:
        return self.stand_in_batch()["ids"].size

    def check_network(self, model: Any) -> None:
        if type(self) is Bert:
            return
        require_methods(self, model, {"__call__": ("ids", "mask", "keys"), "logits": ("states",)})
        if hasattr(model, "pool"):
            require_methods(self, model, {"pool": ("states", "mask")})
        ids, name = jnp.zeros((2, self.config.data.length), jnp.int32), type(model).__name__

        def states_of(lengths: jax.Array) -> jax.Array:
            batch = {"ids": ids, "segments": ids, "length": lengths}
            return top_states(model, batch, None, self.config.model.context)

        traced, states = jax.make_jaxpr(states_of, return_shape=True)(ids[:, 0])
        require_shapes(model, ids, states, self.tokenizer.vocab_size)
        require_logit_scale(
            self, lambda one: one.logits(jnp.zeros(states.shape)), self.tokenizer.vocab_size
        )
        _, (reads_mask,) = dce_jaxpr(traced.jaxpr, [True])
        if not (reads_mask or self.config.model.left_to_right):
            raise UserError(
                f"{name}.__call__ ignores its mask, so padding would change the states of real "
                "tokens. Keep the positions where mask is false from reaching the others."
            )

    def check_outputs(self, model: Any) -> None:
        if type(self).build is Bert.build:
            return
        length, context = self.config.data.length, self.config.model.context
        ids = np.random.default_rng(0).integers(self.tokenizer.vocab_size, size=(1, length))
        half = length // 2

        def alone_and_padded(network: Any) -> Any:
            rows = jnp.asarray(ids[:, :half]), jnp.asarray(ids)
            batches = [{"ids": r, "segments": 0 * r, "length": jnp.full(1, half)} for r in rows]
            return [top_states(network, batch, None, context)[:, :half] for batch in batches]

        if outputs_differ(model, alone_and_padded):
            raise UserError(
                f"In {type(model).__name__}, padding changes the states of real tokens, so a "
                "text's states would depend on its batch. Apply the mask wherever positions mix."
            )

    def publish(self, model: Any) -> "BertModel":
        return BertModel(model, self)

    # As an encoder: [CLS] text [SEP], or a pair with the tokenizer's own separators.

    word_tokens = BaseEncoderMethod.word_tokens  # a word's first piece stands for it

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        positions, batch_size, learning_rate, epochs, dropout_rate = _RECIPES[task]
        # The paper's values barely move a narrow model (Turc et al., 2019, search up to 3e-4).
        learning_rate *= max(_BASE_DIM / self.config.model.dim, 1)
        return {
            "encoder.frozen": False,
            "encoder.max_length": min(positions, self.config.model.context),
            "head.kind": "linear",
            "head.dropout": dropout_rate,
            "train.batch_size": batch_size,
            "train.epochs": epochs,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": float(f"{learning_rate:.2g}"),
            "optimizer.weight_decay": 0.01,
            "optimizer.clip_norm": 1.0,
            "optimizer.eps": 1e-6,
            "optimizer.bias_correction": self.config.model.family != "bert",  # only BERT omits it
            "schedule.name": "linear_from_start",
            "schedule.warmup": 0.1,
        }

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        running = iter(self.tokenizer.align([t for t in texts if isinstance(t, str)]))
        split = iter(self.tokenizer.align_words([t for t in texts if not isinstance(t, str)]))
        aligned = (next(running if isinstance(text, str) else split) for text in texts)
        return [Tokens(rows[:, 0], rows[:, 2:], rows[:, 1]) for rows in aligned]

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        tokenizer = self.tokenizer
        rest: list[Any] = [] if second is None else [tokenizer.between_texts, second.values]
        parts: list[Any] = [[tokenizer.start], first.values, *rest, [tokenizer.separator]]
        ids = np.concatenate(parts, dtype=np.int32)
        boundary = 1 + len(first) + len(tokenizer.between_texts)
        segments = (np.arange(len(ids)) >= boundary).astype(np.int32) * tokenizer.second_segment
        return Packed({"ids": ids, "segments": segments}, len(ids), (1, boundary) if rest else (1,))

    def encoder_network(self, model: Any) -> nnx.Module:
        calls = "__call__", "hidden_states", "pool"
        is_offered = all(offers(model, "without_heads", over=call) for call in calls)
        return model.without_heads() if is_offered else model

    def encoder_states(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        return all_states(network, batch, keys, self.config.model.context)

    def can_pack(self, network: Any) -> bool:
        is_offered = offers(self, "packed_states", over="encoder_states")
        return is_offered and type(network) is BertEncoder and is_stock(network, BertEncoder)

    def packed_states(
        self, network: Any, batch: Batch, packing: Packing, keys: jax.Array | None
    ) -> States:
        refuse_bypass(self, "packed_states", "encoder_states")
        refuse_bypass(network, "packed", "__call__", "pool")
        ids, segments = packing.pack(batch["ids"]), packing.pack(batch["segments"])
        return network.packed(ids, segments, packing, keys)


def _as_its_family(spec: BertSpec, tokenizer: FramedTokenizer) -> BertSpec:
    """The embeddings that transformers' class for `model.family` has."""
    if spec.family in ROBERTAS:
        return spec.replace({"padding_id": tokenizer.pad, "segments": 1})
    return spec.replace({"segments": 0}) if spec.family == "distilbert" else spec


def pretraining_weights(model: Encoder) -> Mapping[str, Any]:
    """The weights of a BERT, or of a task's BERT, under their names in pre-training."""
    if isinstance(model, BertModel):
        return model.weights()
    network = model.as_encoder()[1]
    prefix = "encoder." if isinstance(network, BertEncoder) else ""
    return {prefix + name: value for name, value in weights_of(network).items()}


class BertModel(Encoder, MaskedModel, Predictor, Attending):
    """A trained or imported BERT."""

    description = "a BERT model"
    method: Bert

    def __init__(self, module: nnx.Module, method: Bert) -> None:
        super().__init__(module, method)
        self.tokenizer = method.tokenizer
        self._mask = self.tokenizer.pieces[self.tokenizer.mask]  # as this vocabulary spells it
        self.imported_head: LinearHead | None = None

    def linear_head(self) -> LinearHead | None:
        return self.imported_head

    def attention(self, text: str) -> dict[str, AttentionMap]:
        """Over `[CLS] text [SEP]`. A `[MASK]` in the text is the special token."""
        tokenizer, context = self.tokenizer, self.config.model.context
        if not offers(network := self.as_encoder()[1], "attention_maps", over="__call__"):
            raise UserError(
                "This network does not show its attention. For that, define "
                "attention_maps(ids, mask) beside its __call__."
            )
        ids = [tokenizer.start, *tokenizer.encode_masked(text), tokenizer.separator]
        if len(ids) > context:
            raise UserError(
                f"The text has {len(ids):,} tokens, and the model sees {context:,}. "
                "Give a shorter one."
            )
        pieces = [tokenizer.pieces[piece] for piece in ids]
        weights = np.asarray(_attention(network, np.array([ids], np.int32)))
        return {"self": AttentionMap(weights, pieces, pieces)}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Fills in each line of a text file, or row of a table. One without `[MASK]` stays."""
        if not any(len(self.tokenizer.around_masks(line)) > 1 for line in read_texts(path)):
            raise UserError(
                f"{path} has no {self._mask} for a pre-trained BERT to fill in. Put one in each "
                "line, or fine-tune it to predict labels: jaxpt train classify init=MODEL ..."
            )
        for group in in_groups(read_texts(path), _LINES_PER_GROUP):
            for text, masks in zip(group, self.fill_masks(group), strict=True):
                yield {
                    "text": text,
                    "prediction": self.tokenizer.filled(text, [best[0][0] for best in masks]),
                    "candidates": [dict(first_of_each(candidates)) for candidates in masks],
                }

    def fill_masks(self, texts: Sequence[str]) -> list[list[list[tuple[str, float]]]]:
        """Per text and `[MASK]` in it, the five most probable pieces with their probabilities.

        In a text that is too long for the model, each mask sees a window around itself.
        """
        spec, tokenizer = self.config.model, self.tokenizer
        is_special = np.isin(np.arange(tokenizer.vocab_size), tokenizer.special_ids)

        def candidates(ids: np.ndarray, sizes: np.ndarray) -> list[list[tuple[str, float]]]:
            places, lengths = sizes
            positions = places - int(spec.left_to_right)  # whose states predict the next token
            batch = {"ids": ids, "segments": 0 * ids, "length": lengths, "positions": positions}
            best = _top_candidates(self.module, batch, is_special, spec.context)
            return [
                [(tokenizer.spelt(i), p) for p, i in zip(*row, strict=True) if p >= 0]
                for row in zip(*(np.asarray(array).tolist() for array in best), strict=True)
            ]

        rows = list(map(tokenizer.encode_masked, texts))
        masks = [[at for at, token in enumerate(row) if token == tokenizer.mask] for row in rows]
        around = [tokenizer.start], [tokenizer.separator]
        return at_each_place(candidates, rows, masks, spec.context, around)

    def pseudo_loglikelihood(self, texts: Sequence[str]) -> list[tuple[float, int]]:
        spec, tokenizer = self.config.model, self.tokenizer
        settings = tokenizer.mask, int(spec.left_to_right), tokenizer.vocab_size, spec.context

        def score(ids: np.ndarray, sizes: np.ndarray) -> list[float]:
            return np.asarray(_hidden_token_scores(self.module, ids, sizes, *settings)).tolist()

        rows = tokenizer.encode_batch(as_list(texts))
        places, around = (
            [range(len(row)) for row in rows],
            ([tokenizer.start], [tokenizer.separator]),
        )
        scores = at_each_place(score, rows, places, spec.context, around)
        return [(float(sum(own)), len(own)) for own in scores]


@functools.partial(jax.jit, static_argnames="context")
@jax.default_matmul_precision("highest")
def _top_candidates(
    network: Any, batch: Batch, is_special: jax.Array, context: int
) -> tuple[jax.Array, jax.Array]:
    """The probabilities and ids of the best ordinary tokens, at one position of each row."""
    chosen = states_at(top_states(network, batch, None, context), batch["positions"][:, None])
    probabilities = jax.nn.softmax(network.logits(chosen)[:, 0])[:, : len(is_special)]
    chances, pieces = jax.lax.top_k(jnp.where(is_special, -1, probabilities), _CANDIDATES)
    return constrain(chances), constrain(pieces)


@functools.partial(jax.jit, static_argnames=("mask", "shift", "vocab_size", "context"))
@jax.default_matmul_precision("highest")
def _hidden_token_scores(
    network: Any, ids: Any, sizes: Any, mask: int, shift: int, vocab_size: int, context: int
) -> jax.Array:
    """The log-probability of one masked token in each row, from the state `shift` places before."""
    (places, lengths), rows = sizes, jnp.arange(len(ids))
    batch = {"ids": ids.at[rows, places].set(mask), "segments": 0 * ids, "length": lengths}
    chosen = states_at(top_states(network, batch, None, context), places[:, None] - shift)
    logits = network.logits(chosen)[:, 0, :vocab_size]
    return constrain(log_probabilities(logits, ids[rows, places]))


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(network: Any, ids: jax.Array) -> jax.Array:
    return constrain(network.attention_maps(ids, jnp.ones(ids.shape, bool))[:, 0])
