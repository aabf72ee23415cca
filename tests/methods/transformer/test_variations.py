"""Rows (B) and (E) of the paper's Table 3."""

import functools
import math

import pytest

import jaxpt
from jaxpt.methods.pieces import Words
from jaxpt.methods.transformer import Transformer
from jaxpt.sharding import AbstractModel


@functools.cache
def shapes(*overrides):
    keys = ["precision=float32", "model.mlp_dim=2048", "data.max_length=100", *overrides]
    method = Transformer(
        jaxpt.load_config("transformer:base", keys), Words(["</s>", "⁇"]).to_assets()
    )
    return {name: array.shape for name, array in AbstractModel(method.build).abstract().items()}


def test_smaller_keys_narrow_only_the_queries_and_keys():
    base, narrow = shapes(), shapes("model.key_size=16")
    expected, width = dict(base), 8 * 16
    encoder, decoder = (f"{side}.transformer.blocks" for side in ("encoder", "decoder"))
    for block in (encoder, decoder):
        del expected[f"{block}.attention.qkv.kernel"], expected[f"{block}.attention.qkv.bias"]
    for name, outputs in {
        f"{encoder}.attention.qk": (2, width),
        f"{decoder}.attention.qk": (2, width),
        f"{encoder}.attention.value": (512,),
        f"{decoder}.attention.value": (512,),
        f"{decoder}.cross.query": (width,),
        f"{decoder}.cross.key": (width,),
    }.items():
        expected |= {f"{name}.kernel": (6, 512, *outputs), f"{name}.bias": (6, *outputs)}
    assert narrow == expected
    saved = sum(map(math.prod, base.values())) - sum(map(math.prod, narrow.values()))
    assert saved == pytest.approx(65e6 - 58e6, abs=0.5e6)


def test_learned_positions_add_a_table_to_each_side():
    tables = {"encoder.positions": (100, 512), "decoder.positions": (100, 512)}
    assert not tables.keys() & shapes().keys()
    assert shapes("model.positions=learned") == shapes() | tables
