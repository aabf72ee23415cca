"""BERT in the layout of transformers. Its kernels are (out, in), the transpose of ours."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxpt.encoder import Encoder, LinearHead, Tokens, pad
from jaxpt.formats.checks import require_stock_weights
from jaxpt.formats.hf_sentences import pooling_files, read_pooling
from jaxpt.formats.huggingface import (
    ACTIVATIONS,
    Saved,
    Tensors,
    assemble,
    fraction,
    read_safetensors,
    sizes,
    their_activation,
)
from jaxpt.layers.pooling import SentencePooling
from jaxpt.method import Batch
from jaxpt.methods.bert import (
    NO_WORD_HEAD_FILE,
    Bert,
    BertModel,
    all_states,
    pooled_states,
    pretraining_weights,
    top_states,
)
from jaxpt.methods.configs import BertConfig, BertSpec
from jaxpt.models import Model
from jaxpt.sharding import AbstractModel, constrain, to_host
from jaxpt.text.hf_settings import Declared
from jaxpt.text.subwords import stated_length, tokenizer_files
from jaxpt.text.wordpiece import WordPiece
from jaxpt.utils.errors import UserError, require_choice

_SIZES = {
    "layers": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_dim": "intermediate_size",
    "context": "max_position_embeddings",
    "segments": "type_vocab_size",
}
_NUMBERS = {
    "norm_eps": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_ONLY_SUPPORTED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
# By task: the class in transformers, and its output layer.
_HEADS = {
    "classify": ("BertForSequenceClassification", "classifier"),
    "tag": ("BertForTokenClassification", "classifier"),
    "span": ("BertForQuestionAnswering", "qa_outputs"),
    "multiple_choice": ("BertForMultipleChoice", "classifier"),
}
_REGRESSION = "regression"
_SINGLE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"
_NO_ANSWER = "null_score_diff_threshold"  # transformers has it as an option of a script, not a key

_TABLES = {
    "encoder.tokens.embedding": "embeddings.word_embeddings.weight",
    "encoder.positions": "embeddings.position_embeddings.weight",
    "encoder.segments": "embeddings.token_type_embeddings.weight",
    "word_head.bias": "cls.predictions.bias",
}
_BLOCKS = "encoder.transformer.blocks."
_MODULES = {
    "encoder.embedding_norm": ["embeddings.LayerNorm"],
    _BLOCKS + "attention.qkv": [f"attention.self.{part}" for part in ("query", "key", "value")],
    _BLOCKS + "attention.out": ["attention.output.dense"],
    _BLOCKS + "attention_norm": ["attention.output.LayerNorm"],
    _BLOCKS + "mlp.up": ["intermediate.dense"],
    _BLOCKS + "mlp.down": ["output.dense"],
    _BLOCKS + "mlp_norm": ["output.LayerNorm"],
    "encoder.pooler": ["pooler.dense"],
    "word_head.transform": ["cls.predictions.transform.dense"],
    "word_head.norm": ["cls.predictions.transform.LayerNorm"],
    "sentence_head": ["cls.seq_relationship"],
}
_BY_TOKEN = ("encoder.tokens.embedding", "word_head.bias")
_READ_POSITIONS = ("tag", "span")  # and not the pooled vector; their classes have no pooler
_PROBED_LOGITS = 64  # positions


def _parts(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors of transformers that make up one of our weights, as views of it."""
    if name in _TABLES:
        yield _TABLES[name], array
        return
    module, _, kind = name.rpartition(".")
    stacked = name.startswith(_BLOCKS)
    for index, layer in enumerate(array if stacked else [array]):
        prefix = f"encoder.layer.{index}." if stacked else ""
        fused = len(_MODULES[module]) > 1
        views = np.moveaxis(layer, -2, 0) if fused else [layer]
        for theirs, view in zip(_MODULES[module], views, strict=True):
            yield f"{prefix}{theirs}.{'bias' if kind == 'bias' else 'weight'}", view.T


def _modern_name(name: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))


def read(folder: epath.Path, config: dict[str, Any], tensors: Tensors) -> Model:
    spec, tokenizer = _read_spec(folder, config), WordPiece.from_folder(folder)
    (rows,) = sizes(folder, config, "vocab_size")
    if tokenizer.vocab_size > rows or spec.dim % spec.heads:
        raise UserError(
            f"{folder} does not add up: {tokenizer.vocab_size} tokens for {rows} embeddings, and "
            f"{spec.heads} heads for {spec.dim} dimensions. Download or save the model again."
        )
    tensors.rename(_modern_name)
    _require_sizes(spec, rows, tensors)
    tokenizer, weights = tokenizer.padded_to(rows), dict[str, np.ndarray]()
    if not Declared(folder).has_token_types:  # then transformers takes every token for the first's
        weights["encoder.segments"] = tensors.get(
            _TABLES["encoder.segments"], spec.segments, spec.dim
        )[:1]
        spec = spec.replace({"segments": 1})
    keys = {
        "tokenizer.vocab_size": tokenizer.vocab_size,
        "tokenizer.lowercase": tokenizer.lowercase,
        "objective.next_sentence": "cls.seq_relationship.weight" in tensors,
        "data.length": spec.context,
        "data.final_length": spec.context,
    }
    assets = tokenizer.to_assets()
    if pooling := read_pooling(folder, spec.dim, spec.context, read_safetensors):
        assets |= pooling.to_assets()
    is_tied = config.get("tie_word_embeddings", True) and tensors.are_tied(
        _TABLES["encoder.tokens.embedding"], "cls.predictions.decoder.weight"
    )
    if not ("cls.predictions.bias" in tensors and is_tied):
        assets[NO_WORD_HEAD_FILE] = b"This BERT was imported without a head that fills in masks.\n"
    method = Bert(BertConfig(method="bert", precision="float32", model=spec).replace(keys), assets)
    method.tokenizer = tokenizer

    abstract_model = AbstractModel(method.build)
    if "pooler.dense.weight" not in tensors:  # then the pooled vector is tanh of `[CLS]`'s state
        weights["encoder.pooler.kernel"] = np.eye(spec.dim, dtype=np.float32)
        weights["encoder.pooler.bias"] = np.zeros(spec.dim, np.float32)
    for name, wanted in abstract_model.abstract().items():
        if name in _BY_TOKEN:
            weights[name] = tensors.get(_TABLES[name], rows, *wanted.shape[1:])
        elif name not in weights:
            weights[name] = np.empty(wanted.shape, np.float32)
            for theirs, view in _parts(name, weights[name]):
                view[...] = tensors.get(theirs, *view.shape)
    head = _read_head(folder, config, tensors, spec)
    model = method.as_model(assemble(abstract_model, weights))
    assert isinstance(model, BertModel)
    model.imported_head = head
    return model


def _require_sizes(spec: BertSpec, rows: int, tensors: Tensors) -> None:
    """Finds each of config.json's sizes in the file, before anything of that size is made."""
    tensors.view(_TABLES["encoder.tokens.embedding"], rows, spec.dim)
    tensors.view(_TABLES["encoder.positions"], spec.context, spec.dim)
    tensors.view(_TABLES["encoder.segments"], spec.segments, spec.dim)
    for layer in range(spec.layers):
        tensors.view(f"encoder.layer.{layer}.attention.output.dense.weight", spec.dim, spec.dim)
        tensors.view(f"encoder.layer.{layer}.output.dense.weight", spec.dim, spec.mlp_dim)


def _read_spec(folder: epath.Path, config: dict[str, Any]) -> BertSpec:
    for key, supported in _ONLY_SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise UserError(f"{folder} has {key}={config[key]}; jaxpt reads only {supported}.")
    activation = config.get("hidden_act", "gelu")
    require_choice(f"hidden_act in {folder}", activation, ACTIVATIONS)
    settings: dict[str, Any] = dict(
        zip(_SIZES, sizes(folder, config, *_SIZES.values()), strict=True)
    )
    for ours, theirs in _NUMBERS.items():
        settings[ours] = fraction(folder, config, theirs, getattr(BertSpec, ours))
    return BertSpec(activation=ACTIVATIONS[activation], **settings)


def _read_head(
    folder: epath.Path, config: dict[str, Any], tensors: Tensors, spec: BertSpec
) -> LinearHead | None:
    classes = config.get("architectures") or []
    if not isinstance(classes, list | str):
        raise UserError(f"{folder / 'config.json'} needs a list of names for architectures.")
    task = next((task for task, (kind, _) in _HEADS.items() if kind in classes), None)
    if task is None:
        return None
    labels = _read_labels(folder, config, tensors) if task in ("classify", "tag") else ()
    outputs = len(labels) or (2 if task == "span" else 1)
    layer = _HEADS[task][1]
    kernel = tensors.get(f"{layer}.weight", outputs, spec.dim).T
    bias, length = tensors.get(f"{layer}.bias", outputs), stated_length(folder, spec.context)
    head = LinearHead(task, labels, kernel, bias, length)
    if task == "span" and (threshold := config.get(_NO_ANSWER)) is not None:
        if type(threshold) not in (int, float) or not math.isfinite(threshold):
            raise UserError(f"{folder / 'config.json'} needs a number for {_NO_ANSWER}.")
        return dataclasses.replace(head, no_answer_threshold=threshold)
    if task != "classify":
        return head
    problem = config.get("problem_type") or (_REGRESSION if outputs == 1 else _SINGLE_LABEL)
    require_choice(f"problem_type in {folder}", problem, (_REGRESSION, _SINGLE_LABEL, _MULTI_LABEL))
    if problem == _MULTI_LABEL:
        return dataclasses.replace(head, multi_label=True)
    if (problem == _REGRESSION) != (outputs == 1):
        raise UserError(
            f"{folder} has problem_type={problem} with {outputs} output(s). jaxpt reads a "
            "regression with one output, and a single-label classifier with several."
        )
    return dataclasses.replace(head, labels=()) if problem == _REGRESSION else head


def _read_labels(folder: epath.Path, config: dict[str, Any], tensors: Tensors) -> tuple[str, ...]:
    try:
        count = config.get("num_labels", config.get("_num_labels", 2))
        if names := config.get("id2label"):
            return tuple(str(names[str(index)]) for index in range(len(names)))
        tensors.view("classifier.bias", count)  # before that many names are made
        return tuple(f"LABEL_{index}" for index in range(count))
    except (LookupError, TypeError):
        raise UserError(
            f"{folder / 'config.json'} needs an id2label that names each output, from 0."
        ) from None


def save(model: Encoder) -> Saved:
    method, head = model.as_encoder()[0], model.linear_head()
    assert isinstance(method, Bert)
    spec, tokenizer = method.config.model, method.tokenizer
    if spec.left_to_right:
        raise UserError(
            "The hf format holds bidirectional BERTs, and this one has model.left_to_right=true. "
            "Use the run folder with jaxpt."
        )
    if head is None and not isinstance(model, BertModel):
        raise UserError(
            "transformers has no class for this model's head. Train it with encoder.frozen=false "
            "head.kind=linear, or use `jaxpt predict`."
        )
    # A subclass's own heads have no place in transformers, so only the stock weights are taken.
    stock = AbstractModel(Bert(method.config, method.assets).build).abstract()
    kept = {name: a for name, a in stock.items() if head is None or name.startswith("encoder.")}
    require_stock_weights("hf", own := pretraining_weights(model), kept, "BERT")
    weights = {name: own[name] for name in kept}
    if spec.segments < 2:  # their tokenizer marks a second text whatever the model is
        row = weights.get("encoder.segments", np.zeros((1, spec.dim), np.float32))
        weights["encoder.segments"] = np.repeat(to_host(row), 2, axis=0)
        spec = spec.replace({"segments": 2})

    tensors: dict[str, np.ndarray] = {}
    for name, value in weights.items():
        array = to_host(value)[: tokenizer.vocab_size if name in _BY_TOKEN else None]
        prefix = "bert." if name.startswith("encoder.") else ""
        tensors |= {prefix + theirs: view for theirs, view in _parts(name, array)}
    config = {
        "model_type": "bert",
        "architectures": [_pretrained_class(weights) if head is None else _HEADS[head.task][0]],
        "vocab_size": tokenizer.vocab_size,
        **{theirs: getattr(spec, ours) for ours, theirs in (_SIZES | _NUMBERS).items()},
        "hidden_act": their_activation(spec.activation),
        "pad_token_id": tokenizer.pad,
    }
    if head is not None:
        layer = _HEADS[head.task][1]
        tensors |= {f"{layer}.weight": head.kernel.T, f"{layer}.bias": head.bias}
        config |= _head_keys(head)
        if head.task in _READ_POSITIONS:
            del tensors["bert.pooler.dense.weight"], tensors["bert.pooler.dense.bias"]
    settings: dict[str, Any] = {"model_max_length": (head and head.max_length) or spec.context}
    if "word_head.bias" in weights:  # transformers fills only a mask that its tokenizer finds
        settings["split_special_tokens"] = False
    files = pooling_files(SentencePooling.from_assets(method.assets), spec.dim)
    return Saved(config, tensors, files | tokenizer_files(tokenizer, **settings))


def _pretrained_class(weights: dict[str, Any]) -> str:
    if "word_head.bias" not in weights:
        return "BertModel"
    return "BertForPreTraining" if "sentence_head.bias" in weights else "BertForMaskedLM"


def _head_keys(head: LinearHead) -> dict[str, Any]:
    if head.labels:
        ids = {label: index for index, label in enumerate(head.labels)}
        keys = {"id2label": dict(enumerate(head.labels)), "label2id": ids}
        return keys | ({"problem_type": _MULTI_LABEL} if head.multi_label else {})
    if head.task == "classify":
        return {"id2label": {0: "score"}, "label2id": {"score": 0}, "problem_type": _REGRESSION}
    return {} if head.no_answer_threshold is None else {_NO_ANSWER: head.no_answer_threshold}


def probe(model: Encoder) -> dict[str, Any]:
    """The outputs for a pair of texts that, with a little padding, fills the context."""
    (method, network), head = model.as_encoder(), model.linear_head()
    assert isinstance(method, Bert)
    context, vocab_size = method.config.model.context, method.tokenizer.vocab_size
    count = max(context - context // 16 - 3, 0)
    ids = np.random.default_rng(0).integers(vocab_size, size=count, dtype=np.int32)
    text = Tokens(ids, np.zeros((count, 2), np.int32), np.arange(count))
    packed = method.pack_tokens(text[: count // 2], text[count // 2 :])
    batch = pad([packed], (1, max(context, packed.length)))
    # Without the method as an argument, a stock model and its export share one compiled program.
    custom = None if type(method).encoder_states is Bert.encoder_states else method
    top, pooled = map(to_host, _encoder_outputs(network, batch, custom, context))
    outputs = {"hidden states": top[:, : packed.length]}
    if head is not None:
        features = outputs["hidden states"] if head.task in _READ_POSITIONS else pooled
        return outputs | {"outputs of the task's head": features @ head.kernel + head.bias}
    outputs["pooled vectors"] = pooled
    heads = NO_WORD_HEAD_FILE not in method.assets, method.config.objective.next_sentence
    return outputs | _head_outputs(model.module, batch, context, vocab_size, *heads)


@functools.partial(jax.jit, static_argnames=("custom", "context"))
@jax.default_matmul_precision("highest")
def _encoder_outputs(
    network: Any, batch: Batch, custom: Bert | None, context: int
) -> tuple[jax.Array, jax.Array]:
    if custom is None:
        states = all_states(network, batch, None, context)
    else:
        states = custom.encoder_states(network, batch, None)
    return constrain(states.top), constrain(states.pooled)


@functools.partial(jax.jit, static_argnames=("context", "vocab_size", "words", "next_sentence"))
@jax.default_matmul_precision("highest")
def _head_outputs(
    network: Any, batch: Batch, context: int, vocab_size: int, words: bool, next_sentence: bool
) -> dict[str, jax.Array]:
    states, outputs = top_states(network, batch, None, context), {}
    if words:
        outputs["logits"] = network.logits(states[:, : min(_PROBED_LOGITS, context // 2)])[
            ..., :vocab_size
        ]
    if next_sentence:
        pooled = pooled_states(network, states, batch["length"])
        outputs["next-sentence logits"] = network.sentence_head(pooled)
    return jax.tree.map(constrain, outputs)
