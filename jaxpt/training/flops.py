"""Model FLOPs: two for each multiply-add in a function's matrix products and convolutions.

As in Chowdhery et al. (2022), attention counts in full, and what is recomputed to save memory does
not count. XLA's own figure is of no use here, since it counts the body of a loop once.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxpt.layers.cpu_product import PRODUCT


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """Only the arguments' shapes are read. A loop whose length is not static counts once."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    with jax.set_mesh(None):
        jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
        return _in_jaxpr(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _in_jaxpr(jaxpr: Jaxpr) -> float:
    return sum(
        _in_equation(equation)
        for equation in jaxpr.eqns
        if "rematted_computation" not in str(equation.source_info.name_stack)
    )


def _in_equation(equation: JaxprEqn) -> float:
    name, parameters = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated", PRODUCT.name):
        inner = list(map(_in_jaxpr, jaxprs_in_params(parameters)))
        return max(inner, default=0.0) * (parameters["length"] if name == "scan" else 1)
    operands: list[Any] = [*equation.invars, *equation.outvars]
    left, right, result = (operand.aval.shape for operand in operands)
    if name == "dot_general":
        summed = math.prod(left[axis] for axis in parameters["dimension_numbers"][0][0])
    elif name == PRODUCT.name:
        summed = left[-1]
    else:
        summed = math.prod(right) // right[parameters["dimension_numbers"].rhs_spec[0]]
    return 2.0 * summed * math.prod(result)
