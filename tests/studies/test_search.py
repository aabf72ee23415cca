import math

import numpy as np

from jaxpt.studies.search import is_behind, propose
from jaxpt.studies.space import Range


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
