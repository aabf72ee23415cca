import jax.numpy as jnp
import numpy as np
import pytest

from jaxpt.methods.sparse import MAX_USES, RowOptimizer

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)


def step(optimizer, ids, rows):
    tables = {"table": jnp.asarray(TABLE)}
    gradients = {"table": (jnp.array(ids), jnp.array(rows, jnp.float32))}
    tables, accumulators = optimizer.apply(tables, optimizer.init(tables), gradients, 0.5)
    return tables["table"] - TABLE, accumulators.get("table")


def test_sgd_sums_the_gradients_of_a_row_and_ignores_padding():
    moved, _ = step(
        RowOptimizer("sgd"), [2, 0, 2] + [4] * 20, [[1, 2], [4, 4], [3, 0]] + [[9, 9]] * 20
    )
    np.testing.assert_allclose(moved, [[-2, -2], [0, 0], [-2, -1], [0, 0]])


def test_sgd_holds_back_a_row_that_a_step_uses_very_often():
    moved, _ = step(RowOptimizer("sgd"), [1] * 100 + [3], [[1, 1]] * 101)
    np.testing.assert_allclose(moved[:, 0], [0, -0.5 * MAX_USES, 0, -0.5], rtol=1e-5)


def test_a_rare_row_is_not_held_back_for_a_common_ones_uses():
    ids, tables = jnp.array([0] * 100 + [2**16]), {"table": jnp.zeros((70_000, 1))}
    tables, _ = RowOptimizer("sgd").apply(tables, {}, {"table": (ids, jnp.ones((101, 1)))}, 1.0)
    assert tables["table"][2**16, 0] == -1


def test_adagrad_keeps_one_accumulator_per_row():
    moved, sums = step(RowOptimizer("adagrad", 1.0), [2, 2, 4], [[3, 1], [4, 2], [9, 9]])
    np.testing.assert_allclose(sums, [1, 1, 1 + 5 + 10, 1])
    np.testing.assert_allclose(moved, [[0, 0], [0, 0], [-0.5 * 7 / 4, -0.5 * 3 / 4], [0, 0]])


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_parts_stand_for_their_concatenation(name):
    ids, rows = jnp.array([2, 2, 0, 2, 2]), jnp.arange(10.0).reshape(5, 2)
    optimizer, tables = RowOptimizer(name), {"table": jnp.asarray(TABLE)}
    parts = {"table": ((ids[:3], ids[3:]), (rows[:3], rows[3:]))}
    after, _ = optimizer.apply(tables, optimizer.init(tables), parts, 0.5)
    np.testing.assert_allclose(after["table"] - TABLE, step(optimizer, ids, rows)[0], rtol=1e-6)
