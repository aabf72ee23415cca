"""Each method's loss as its paper writes it, in float32, for autodiff to differentiate.

A loss is a function of the weights by their checkpoint names, a batch, and the config's overrides.
Nothing here may use jaxpt's layers or kernels, because they are checked against it. Dropout is off.
Axes: B batch, T time, D hidden size, V vocabulary, H heads, K head size, N noise words.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, log_softmax, relu, sigmoid, softmax

from jaxpt.methods.glove import glove_loss
from jaxpt.methods.word2vec import skipgram_loss

Tree = Mapping[str, Any]


def under(weights: Tree, prefix: str) -> Tree:
    start = f"{prefix}."
    return {name.removeprefix(start): w for name, w in weights.items() if name.startswith(start)}


def linear(w: Tree, name: str, x: Array) -> Array:
    return jnp.tensordot(x, w[f"{name}.kernel"], 1) + w[f"{name}.bias"]


def layer_norm(w: Tree, name: str, x: Array, eps: float) -> Array:
    normalised = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps)
    return normalised * w[f"{name}.scale"] + w[f"{name}.bias"]


def cross_entropy(logits: Array, targets: Array, mask: Array, smoothing: float = 0.0) -> Array:
    log_p = log_softmax(logits)
    chosen = jnp.take_along_axis(log_p, targets[..., None], -1)[..., 0]
    return -(((1 - smoothing) * chosen + smoothing * log_p.mean(-1)) * mask).sum() / mask.sum()


def _is_real(ids_BT: Array, lengths_B: Array) -> Array:
    return jnp.arange(ids_BT.shape[1]) < lengths_B[:, None]


# Word embeddings. A row of a word2vec batch is a run of consecutive words with its own noise words.


def _word_loss(w: Tree, batch: Tree, settings: Tree, hidden_BTD: Array) -> Array:
    """The loss of predicting each word of the batch from a hidden vector."""
    words = batch["words"]
    if "nodes" in w:  # hierarchical softmax: a turn is 2 * node + bit, and -1 is past the root
        turns = batch["objective"].turns[words]
        scores = jnp.einsum("btd,btpd->btp", hidden_BTD, w["nodes"][turns // 2])
        return -(log_sigmoid((1 - 2 * (turns % 2)) * scores) * (turns >= 0)).sum(-1)
    noise_BN = batch["draws"].objective

    def row_loss(hidden_TD: Array, words_T: Array, noise_N: Array) -> Array:
        weights_TN = (noise_N != words_T[:, None]) * settings["model.negatives"] / len(noise_N)
        noise_TND = w["outputs"][jnp.broadcast_to(noise_N, weights_TN.shape)]
        return skipgram_loss(hidden_TD, w["outputs"][words_T], noise_TND, weights_TN)

    return jax.vmap(row_loss)(hidden_BTD, words, noise_BN)


def _undivided_mean(total: Array, count: Array) -> Array:
    """As in the original programs, each summand gets the whole gradient of the mean."""
    return total + jax.lax.stop_gradient(total / count - total)


def skipgram(w: Tree, batch: Tree, settings: Tree) -> Array:
    window, lines, width = settings["model.window"], batch["lines"], batch["words"].shape[1]

    def at_offset(offset: Array) -> Array:
        other = jnp.arange(width) + offset
        is_pair = (other >= 0) & (other < width) & (lines[:, other] == lines) & (offset != 0)
        # The chance that a random radius reaches the pair, over the chance that a row holds it.
        weight = (window - abs(offset) + 1) / window / (1 - abs(offset) / width)
        losses = _word_loss(w, batch, settings, w["inputs"][batch["words"][:, other]])
        return weight * (losses * is_pair).sum()

    return jax.vmap(at_offset)(jnp.arange(-window, window + 1)).sum()


def cbow(w: Tree, batch: Tree, settings: Tree) -> Array:
    lines, places = batch["lines"], jnp.arange(batch["words"].shape[1])
    distance = abs(places[:, None] - places)
    context_BTT = (distance > 0) & (distance <= batch["draws"].radii[..., None])
    context_BTT &= lines[:, :, None] == lines[:, None]
    count = context_BTT.sum(-1, keepdims=True)
    hidden = _undivided_mean(context_BTT @ w["inputs"][batch["words"]], jnp.maximum(count, 1))
    return (_word_loss(w, batch, settings, hidden) * (count[..., 0] > 0)).sum()


def fasttext(w: Tree, batch: Tree, settings: Tree) -> Array:
    rows, offsets = batch["ngrams"]  # word i has the n-grams rows[offsets[i] : offsets[i + 1]]
    owners, words = jnp.searchsorted(offsets, jnp.arange(len(rows)), "right") - 1, len(w["inputs"])
    total = w["inputs"] + jax.ops.segment_sum(w["ngrams"][rows], owners, words)
    vectors = _undivided_mean(total, 1 + jnp.diff(offsets)[:words, None])
    return skipgram({**w, "inputs": vectors}, batch, settings)


def glove(w: Tree, batch: Tree, settings: Tree) -> Array:
    """A row of the batch is a word i, then words j with their counts, for both X_ij and X_ji."""
    dim, words, contexts = settings["model.dim"], w["words"], w["contexts"]
    i, j, counts = batch["ids"][:, :1], batch["ids"][:, 1:], batch["counts"][:, 1:]

    def entries(i: Array, j: Array) -> Array:
        product = (words[i, :dim] * contexts[j, :dim]).sum(-1)
        scores = product + words[i, dim] + contexts[j, dim + 1]
        return glove_loss(scores, counts, settings["model.x_max"], settings["model.alpha"])

    return (entries(i, j) + entries(j, i) * (i != j)).sum()


# Recurrent networks. A state is (hidden, cell).


def lstm_step(
    w: Tree, x_BD: Array, state: Any, cell_clip: float = jnp.inf, projection_clip: float = jnp.inf
) -> tuple[Array, Array]:
    hidden, cell = state
    gates = x_BD @ w["input_kernel"] + hidden @ w["recurrent_kernel"] + w["bias"]
    i, f, g, o = jnp.split(gates, 4, -1)
    cell = jnp.clip(sigmoid(f) * cell + sigmoid(i) * jnp.tanh(g), -cell_clip, cell_clip)
    hidden = sigmoid(o) * jnp.tanh(cell)
    if "projection" in w:
        hidden = jnp.clip(hidden @ w["projection"], -projection_clip, projection_clip)
    return hidden, cell


def lstm(
    w: Tree, x_BTD: Array, state: Any, lengths: Any = None, reverse: bool = False, **clips: float
) -> tuple[Array, Any]:
    """The outputs and the last state. Padding gives zeros, and leaves the state as it is."""

    def step(state: Any, t: Array) -> tuple[Any, Array]:
        hidden, cell = lstm_step(w, x_BTD[:, t], state, **clips)
        live = True if lengths is None else (t < lengths)[:, None]
        return (jnp.where(live, hidden, state[0]), jnp.where(live, cell, state[1])), hidden * live

    state, outputs = jax.lax.scan(step, tuple(state), jnp.arange(x_BTD.shape[1]), reverse=reverse)
    return outputs.swapaxes(0, 1), state


def character_cnn(w: Tree, spellings: Array, activation: Callable[[Array], Array]) -> Array:
    """(words, characters) to (words, D): every filter at every position of every word."""
    vectors, pooled = w["characters"][spellings], list[Array]()
    while filters := under(w, f"filters.{len(pooled)}"):
        layout = ("NWC", "WIO", "NWC")
        responses = jax.lax.conv_general_dilated(
            vectors, filters["kernel"], (1,), "VALID", dimension_numbers=layout
        )
        pooled.append(activation((responses + filters["bias"]).max(1)))
    x, index = jnp.concatenate(pooled, -1), 0
    while highway := under(w, f"highways.{index}"):
        gate = sigmoid(linear(highway, "gate", x))
        x, index = gate * relu(linear(highway, "transform", x)) + (1 - gate) * x, index + 1
    return linear(w, "projection", x)


def elmo(w: Tree, batch: Tree, settings: Tree) -> Array:
    spellings, words = batch["spellings"], settings["data.max_words"] + 3  # with special tokens
    clips = {name: settings[f"model.{name}"] for name in ("cell_clip", "projection_clip")}
    flat = spellings.reshape(-1, spellings.shape[-1])
    vectors = character_cnn(under(w, "encoder.words"), flat, relu).reshape(*spellings.shape[:3], -1)

    def direction(way: int) -> Array:
        x = vectors[:, way]
        for layer in range(settings["model.layers"]):
            state = w["hidden"][:, way, layer], w["cell"][:, way, layer]
            y, _ = lstm(under(w, f"encoder.stacks.{way}.layers.{layer}"), x, state, **clips)
            x = x + y if layer else y
        logits = x @ w["softmax.table.embedding"][:words].T + w["softmax.bias"][:words]
        return cross_entropy(logits, batch["targets"][:, way], batch["loss_mask"])

    return (direction(0) + direction(1)) / 2


def flair(w: Tree, batch: Tree, settings: Tree) -> Array:
    def direction(index: int, name: str) -> Array:
        model, ids = under(w, f"network.{name}"), batch[name]
        state = w["carry"][:, index, 0].swapaxes(0, 1)
        x, _ = lstm(under(model, "lstms.0"), model["embedding"][ids[:, :-1]], state)
        return cross_entropy(linear(model, "decoder", x), ids[:, 1:], batch["mask"])

    return direction(0, "forward") + direction(1, "backward")


def _decoder_inputs(batch: Tree) -> Array:
    """The targets moved right, after the token that ends every sentence."""
    targets = batch["target"]
    return jnp.roll(targets, 1, 1).at[:, 0].set(targets[0, batch["target_length"][0] - 1])


def _translation_loss(logits: Array, batch: Tree, settings: Tree) -> Array:
    logits, targets = logits[..., : settings["tokenizer.vocab_size"]], batch["target"]
    mask = _is_real(targets, batch["target_length"])
    return cross_entropy(logits, targets, mask, settings["train.label_smoothing"])


def cove(w: Tree, batch: Tree, settings: Tree) -> Array:
    source, lengths, decoder = batch["source"], batch["source_length"], under(w, "decoder")
    memory = w["encoder.words.vectors"][source - 1] * (source > 0)[..., None]
    zeros, states = jnp.zeros((2, len(source), settings["model.dim"])), []
    for layer in range(settings["model.layers"]):
        forward = lstm(under(w, f"encoder.lstm.forward.{layer}"), memory, zeros, lengths)
        backward = lstm(under(w, f"encoder.lstm.backward.{layer}"), memory, zeros, lengths, True)
        memory, state = jax.tree.map(lambda *both: jnp.concatenate(both, -1), forward, backward)
        states.append(state)

    def step(carry: Any, token_BD: Array) -> tuple[Any, Array]:
        (states, context), after = carry, []
        x = jnp.concatenate([token_BD, context], -1)
        for layer, state in enumerate(states):
            after.append(lstm_step(under(decoder, f"lstms.{layer}"), x, state))
            x = after[-1][0]
        scores = jnp.einsum("btd,bd->bt", memory, linear(decoder, "query", x))
        alpha = softmax(jnp.where(_is_real(source, lengths), scores, -1e9))
        attended = jnp.einsum("bt,btd->bd", alpha, memory)
        context = jnp.tanh(linear(decoder, "combine", jnp.concatenate([attended, x], -1)))
        return (after, context), context

    tokens_TBD = decoder["tokens.embedding"][_decoder_inputs(batch).T]
    _, contexts = jax.lax.scan(step, (states, jnp.zeros_like(memory[:, 0])), tokens_TBD)
    logits = contexts.swapaxes(0, 1) @ decoder["output.embedding"].T + decoder["bias"]
    return _translation_loss(logits, batch, settings)


# Transformers. `visible` says which keys a query sees, and broadcasts to (B, H, T, T).


def attention(query: Array, key: Array, value: Array, visible: Array, heads: int) -> Array:
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    scores = jnp.einsum("bshk,bthk->bhst", q, k) / q.shape[-1] ** 0.5
    weights = softmax(jnp.where(visible, scores, -1e9))
    return jnp.einsum("bhst,bthk->bshk", weights, v).reshape(query.shape)


def _blocks(
    w: Tree,
    x: Array,
    visible: Callable[[Array], Array],
    heads: int,
    activation: Callable[[Array], Array],
    eps: float,
    pre_norm: bool = False,
    memory: tuple[Array, Array] | None = None,
) -> Array:
    """`visible` is a function of the layer. `memory` is an encoder's states and their mask."""

    def block(x: Array, layer: tuple[Tree, Array]) -> tuple[Array, None]:
        w, index = layer

        def self_attention(x: Array) -> Array:
            q, k, v = jnp.unstack(linear(w, "attention.qkv", x), axis=2)
            return linear(w, "attention.out", attention(q, k, v, visible(index), heads))

        def cross_attention(x: Array) -> Array:
            assert memory is not None
            k, v = linear(w, "cross.key", memory[0]), linear(w, "cross.value", memory[0])
            return linear(
                w, "cross.out", attention(linear(w, "cross.query", x), k, v, memory[1], heads)
            )

        def mlp(x: Array) -> Array:
            return linear(w, "mlp.down", activation(linear(w, "mlp.up", x)))

        for name, branch in (
            ("attention", self_attention),
            ("cross", cross_attention),
            ("mlp", mlp),
        ):
            if under(w, name):
                norm = functools.partial(layer_norm, w, f"{name}_norm", eps=eps)
                x = x + branch(norm(x)) if pre_norm else norm(x + branch(x))
        return x, None

    stacked = under(w, "transformer.blocks")
    return jax.lax.scan(block, x, (stacked, jnp.arange(len(stacked["mlp.up.bias"]))))[0]


def transformer(w: Tree, batch: Tree, settings: Tree) -> Array:
    table, (length, dim) = (
        w["encoder.tokens.embedding"],
        (batch["source"].shape[1], settings["model.dim"]),
    )
    angles = jnp.arange(length)[:, None] / 10_000 ** (jnp.arange(0, dim, 2) / dim)
    positions = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(length, dim)
    source, inputs = (
        table[ids] * dim**0.5 + positions for ids in (batch["source"], _decoder_inputs(batch))
    )
    is_real = _is_real(batch["source"], batch["source_length"])[:, None, None]
    blocks = functools.partial(_blocks, heads=settings["model.heads"], activation=relu, eps=1e-5)
    memory = blocks(under(w, "encoder"), source, lambda _: is_real), is_real
    x = blocks(under(w, "decoder"), inputs, lambda _: jnp.tri(length, dtype=bool), memory=memory)
    return _translation_loss(x @ table.T, batch, settings)


def bert(w: Tree, batch: Tree, settings: Tree) -> Array:
    encoder, ids, eps = under(w, "encoder"), batch["ids"], 1e-12
    table, gelu = encoder["tokens.embedding"], functools.partial(jax.nn.gelu, approximate=False)
    x = table[ids] + encoder["positions"] + encoder["segments"][batch["segments"]]
    x = layer_norm(encoder, "embedding_norm", x, eps)
    is_real = _is_real(ids, batch["length"])[:, None, None]
    x = _blocks(encoder, x, lambda _: is_real, settings["model.heads"], gelu, eps)

    masked = x[jnp.arange(len(x))[:, None], batch["positions"]]
    masked = layer_norm(w, "word_head.norm", gelu(linear(w, "word_head.transform", masked)), eps)
    logits = (masked @ table.T + w["word_head.bias"])[..., : settings["tokenizer.vocab_size"]]
    pair_logits = linear(w, "sentence_head", jnp.tanh(linear(encoder, "pooler", x[:, 0])))
    next_sentence = cross_entropy(pair_logits, 1 - batch["follows"], batch["length"] > 0)
    return cross_entropy(logits, batch["targets"], batch["scored"]) + next_sentence


def gpt(w: Tree, batch: Tree, settings: Tree, pre_norm: bool) -> Array:
    table, places = w["tokens.embedding"], jnp.arange(batch["inputs"].shape[1])
    distance, window = places[:, None] - places, settings.get("model.window", len(places))

    def visible(layer: Array) -> Array:  # GPT-3 narrows every second layer to a band
        return (distance >= 0) & ((layer % 2 == 0) | (distance < window))

    x = table[batch["inputs"]] + w["positions"]
    x = _blocks(w, x, visible, settings["model.heads"], jax.nn.gelu, 1e-5, pre_norm)
    x = layer_norm(w, "final_norm", x, 1e-5) if pre_norm else x
    logits = x @ table[: settings["tokenizer.vocab_size"]].T
    return cross_entropy(logits, batch["targets"], batch["mask"])


def modern(w: Tree, batch: Tree, settings: Tree) -> Array:
    """Two layers. The first has the window, and the second the value embedding."""
    ids, size = batch["inputs"], settings["model.dim"] // settings["model.heads"]
    places, cap = jnp.arange(ids.shape[1]), settings["model.soft_cap"]
    distance = places[:, None] - places
    frequencies = jnp.append(1024.0 ** -(jnp.arange(size // 4) / (size // 4)), jnp.zeros(size // 4))
    angles_T1K = places[:, None, None] * jnp.tile(frequencies, 2)

    def rms(x: Array) -> Array:
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def heads(x: Array) -> Array:
        return x.reshape(*ids.shape, -1, size)

    def rotated(x: Array) -> Array:
        quarter_turn = jnp.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
        return x * jnp.cos(angles_T1K) + quarter_turn * jnp.sin(angles_T1K)

    x = rms(w["tokens.embedding"][ids]) * w["embedding_norm.scale"]
    for layer, reach in enumerate((settings["model.window"], len(places))):
        own = {name: stack[layer] for name, stack in under(w, "blocks").items()}
        h = rms(x) * own["attention_norm.scale"]
        key_BT1K, value_BT1K = (heads(h @ own["attention.key_value.kernel"][:, i]) for i in (0, 1))
        if layer:
            gate_BT1 = 2 * sigmoid(h[..., :32] @ w["value_embeddings.0.gate"])
            value_BT1K += heads(gate_BT1 * w["value_embeddings.0.embedding"][ids])
        query_BTHK = rotated(rms(heads(h @ own["attention.query.kernel"])))
        scores = jnp.einsum("bqhk,btk->bhqt", query_BTHK, rotated(rms(key_BT1K))[:, :, 0])
        visible = (distance >= 0) & (distance < reach)
        weights = softmax(jnp.where(visible, scores / size**0.5, -jnp.inf))
        attended = jnp.einsum("bhqt,btk->bqhk", weights, value_BT1K[:, :, 0]).reshape(x.shape)
        x += attended @ own["attention.out.kernel"]
        hidden = relu((rms(x) * own["mlp_norm.scale"]) @ own["mlp.up.kernel"]) ** 2
        x += hidden @ own["mlp.down.kernel"]
    head = w["head.embedding"][: settings["tokenizer.vocab_size"]]
    logits = cap * jnp.tanh((rms(x) * w["final_norm.scale"]) @ head.T / cap)
    return cross_entropy(logits, batch["targets"], batch["mask"])


LOSSES: dict[str, Callable[[Tree, Tree, Tree], Array]] = {
    "skipgram": skipgram,
    "cbow": cbow,
    "hierarchical-softmax": skipgram,
    "glove": glove,
    "fasttext": fasttext,
    "cove": cove,
    "flair": flair,
    "elmo": elmo,
    "transformer": transformer,
    "bert": bert,
    "gpt": functools.partial(gpt, pre_norm=False),
    "gpt2": functools.partial(gpt, pre_norm=True),
    "gpt3": functools.partial(gpt, pre_norm=True),
    "modern": modern,
}
