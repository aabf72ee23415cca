"""What `precision=auto` stands for on this machine. A run stores the answer, and resumes in it."""

import jax

from jaxpt.config import Config
from jaxpt.method import Assets, BaseMethod, Method
from jaxpt.utils.process import processor_features

# In a narrower network, rounding the operands takes much of the time that the products save.
_MIN_WIDTH = 384


def is_bfloat16_faster_on_cpu(width: int) -> bool:
    """Several CPU devices stand in for accelerators, and do not get the fast products."""
    is_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return is_one_cpu and width >= _MIN_WIDTH and "avx512_bf16" in processor_features().split()


def gains_from_bfloat16_on_cpu(kind: type[BaseMethod], config: Config, assets: Assets) -> bool:
    return issubclass(kind, Method) and is_bfloat16_faster_on_cpu(
        kind.trained_width(config, assets)
    )
