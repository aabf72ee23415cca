"""When to stop for a signal. A signal reaches one host, and all must save the same step."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpt.core import hosts
from jaxpt.core.mesh import MESH_AXES, sharding
from jaxpt.core.signals import StopRequest


class Stopping:
    def __init__(self, request: StopRequest, mesh: Mesh) -> None:
        self.request, self._mesh = request, mesh
        self._highest = jax.jit(jnp.max, out_shardings=sharding(mesh))
        self._vote: jax.Array | None = None

    def is_agreed(self) -> bool:
        """Hosts vote on the devices, and read the last call's vote, so that none has to wait."""
        if hosts.count() == 1:
            return bool(self.request.received)
        if self._vote is not None and (number := int(self._vote)):
            self.request.received = number
            return True
        own = np.array([self.request.received or 0], np.int32)
        place = NamedSharding(self._mesh, PartitionSpec(MESH_AXES))
        self._vote = self._highest(
            jax.make_array_from_callback((self._mesh.size,), place, lambda _: own)
        )
        return False

    def at_once(self) -> contextlib.AbstractContextManager[None]:
        """For work that may be abandoned. One host of several cannot: the others wait for it."""
        return self.request.immediate() if hosts.count() == 1 else contextlib.nullcontext()
