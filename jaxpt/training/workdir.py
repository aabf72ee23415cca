"""Holding a workdir while a run trains in it."""

import contextlib
from collections.abc import Iterator

from jaxpt.core import hosts
from jaxpt.core.errors import UserError
from jaxpt.core.files import is_local, make_folder, remove_if_empty
from jaxpt.core.lease import Lease
from jaxpt.core.run_folder import RunFolder
from jaxpt.data.cache import shared_through, withdraw


@contextlib.contextmanager
def owned(run: RunFolder) -> Iterator[Lease]:
    """The leader holds the lease. A folder that this made, and that stayed empty, is removed."""
    spans_machines = hosts.count() > 1 or not is_local(run.path)
    lease = Lease(run.path, patient=spans_machines)
    with contextlib.ExitStack() as stack:

        def hold() -> None:
            stack.enter_context(_made(run))
            stack.enter_context(lease.held())
            run.require_usable()

        hosts.on_leader(hold)
        if not all(hosts.gathered(lease.is_visible())):
            raise UserError(
                f"Not every host sees the same {run.path}. Give a --workdir in a bucket "
                "(gs://BUCKET/NAME) or on a shared file system."
            )
        if spans_machines:
            stack.enter_context(shared_through(run.prepared_folder))
        yield lease
        hosts.on_leader(lambda: withdraw(run.prepared_folder))


@contextlib.contextmanager
def _made(run: RunFolder) -> Iterator[None]:
    existed = run.path.exists()
    make_folder(run.path, "choose another --workdir")
    try:
        yield
    except UserError:
        if not existed:
            remove_if_empty(run.path)
        raise
