import math

import numpy as np

import jaxpt
from jaxpt.studies.jobs import as_overrides, values_of
from jaxpt.studies.search import Range, grid, is_behind, propose, read_arguments
from tests.runs import TOY
from tests.sweeps import RATE


def read(*arguments, declared=None):
    return read_arguments(jaxpt.load_config(TOY), declared or {}, arguments)


def test_values_are_read_by_their_keys_types():
    fixed, axes = read(
        f"{RATE}=1e-3,0.001,1",
        "--config.optimizer.clip_norm=None,1",
        "optimizer.no_decay=[bias,scale],[]",
        "data.train=[a.txt,b.txt]",
        "data.valid='a, b.txt'",
        "train.batch_size=log:8:64",
        "model.dropout=uniform:0:0.5",
    )
    assert fixed == {"data.train": ["a.txt", "b.txt"], "data.valid": "a, b.txt"}
    assert axes == {
        RATE: [0.001, 1.0],
        "optimizer.clip_norm": [None, 1.0],
        "optimizer.no_decay": [["bias", "scale"], []],
        "train.batch_size": Range(8, 64, log=True),
        "model.dropout": Range(0.0, 0.5, log=False),
    }
    for point in grid(axes):
        values = values_of(jaxpt.load_config(TOY, as_overrides(fixed | point)))
        assert {key: values[key] for key in fixed | point} == fixed | point


def test_arguments_replace_what_a_file_declares():
    declared = {"train.epochs": [3, 4], RATE: "log:0.1:1", "seed": (0, 1)}
    fixed, axes = read("train.steps=5", f"{RATE}=1,2", declared=declared)
    assert (fixed, axes) == ({"train.steps": 5}, {RATE: [1.0, 2.0], "seed": [0, 1]})


def searched(axes, cost, trials, bayesian):
    history = []
    while len(history) < trials and (point := propose(axes, history, bayesian=bayesian)):
        history.append((point, cost(point)))
    return [point for point, _ in history]


def test_bayesian_search_closes_in_and_shuns_failures():
    def cost(point):
        return math.inf if point["rate"] > 0.1 else abs(math.log10(point["rate"]) + 4)

    axes = {"rate": Range(1e-8, 100.0, log=True)}
    guided, blind = (searched(axes, cost, 30, bayesian) for bayesian in (True, False))
    assert np.median([cost(p) for p in guided[15:]]) < np.median([cost(p) for p in blind]) / 2
    assert all(point["rate"] in axes["rate"] for point in guided + blind)
    assert searched(axes, cost, 10, bayesian=True) == guided[:10]


def test_a_small_space_is_tried_once_and_ends():
    axes = {"layers": Range(1, 3, log=False), "parts": [["a"], []]}
    points = searched(axes, lambda point: point["layers"], 100, bayesian=True)
    assert sorted((p["layers"], p["parts"]) for p in points) == [
        (layers, parts) for layers in (1, 2, 3) for parts in ([], ["a"])
    ]


def test_a_trial_is_behind_when_its_best_is_worse_than_the_median():
    finished = [[9, cost, 0] for cost in (1, 2, 4, 5)]
    assert is_behind([9, 3.1], finished)
    assert not is_behind([2.9, 8], finished)
    assert not is_behind([99], finished)  # the first validation says too little
    assert not is_behind([99, 99], finished[:3])
