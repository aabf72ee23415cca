"""What `precision=auto` stands for on this machine. A run stores the answer, and resumes in it."""

import jax

from jaxpt.config import Config
from jaxpt.method import Assets, BaseMethod, Method
from jaxpt.utils.process import processor_features

# In a narrower network, rounding the operands takes much of the time that the products save.
_MIN_WIDTH = 384


def gains_from_bfloat16_on_cpu(kind: type[BaseMethod], config: Config, assets: Assets) -> bool:
    """Several CPU devices stand in for accelerators, and do not get the fast products."""
    return (
        jax.default_backend() == "cpu"
        and jax.device_count() == 1
        and "avx512_bf16" in processor_features().split()
        and issubclass(kind, Method)
        and kind.trained_width(config, assets) >= _MIN_WIDTH
    )
