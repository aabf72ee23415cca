"""Getting a TPU and giving it back. Nothing here knows what runs on it."""

import enum
import json
from typing import Any

from jaxpt.utils.accelerators import find_accelerator

from .gcloud import Gcloud
from .record import Launch


class State(enum.Enum):
    ABSENT = "absent"
    COMING = "being created, repaired or taken away"
    READY = "ready"
    LOST = "preempted or failed"
    FOREIGN = "not created by this launch"


_STATES = {
    **dict.fromkeys(("READY", "ACTIVE"), State.READY),
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "STOPPED", "FAILED", "SUSPENDED"), State.LOST),
    "UNKNOWN": State.LOST,  # after a repair that failed
}


class Tpu:
    """A TPU that is created at once, or not at all."""

    group = "tpu-vm"

    def __init__(self, launch: Launch, gcloud: Gcloud) -> None:
        self.launch, self.gcloud = launch, gcloud

    def _listed(self) -> dict[str, Any] | None:
        # Unlike `describe`, a list tells a resource that is gone from a call that failed.
        found = json.loads(self.gcloud(self.group, "list", "--format=json", timeout=300) or "[]")
        return next((one for one in found if one["name"].split("/")[-1] == self.launch.name), None)

    def _is_ours(self, resource: dict[str, Any]) -> bool:
        return self.launch.token in json.dumps(resource)

    def _state_name(self, resource: dict[str, Any]) -> str:
        return resource.get("state", "")

    def state(self) -> State:
        if (resource := self._listed()) is None:
            return State.ABSENT
        if not self._is_ours(resource):
            return State.FOREIGN
        return _STATES.get(self._state_name(resource), State.COMING)

    def failure(self) -> str:
        """Why it is lost, if Google says so."""
        return ""

    def _image_flags(self, runtime: str) -> list[str]:
        return [f"--version={runtime}"]

    def create(self) -> None:
        launch, accelerator = self.launch, find_accelerator(self.launch.accelerator)
        self.gcloud(
            *(self.group, "create", launch.name, f"--accelerator-type={accelerator.google_name}"),
            *self._image_flags(accelerator.chip.runtime_version),
            f"--labels=jaxpt-launch={launch.token}",
            *["--spot"] * launch.spot,
            *launch.create_flags,
        )

    def deletion(self) -> list[str]:
        return [self.group, "delete", self.launch.name]

    def delete(self) -> None:
        """The label is read first: someone else may have taken the name in the meantime."""
        if self.gcloud.dry_run or self.state() not in (State.ABSENT, State.FOREIGN):
            self.gcloud(*self.deletion())


class QueuedTpu(Tpu):
    """A request that waits for capacity."""

    group = "queued-resources"

    def state(self) -> State:
        state, node = super().state(), Tpu(self.launch, self.gcloud)
        # Deleting a request deletes its node, so none is made for a node that is someone else's.
        if state is State.ABSENT and node.state() is State.FOREIGN:
            return State.FOREIGN
        # A request has no state for a node that is stopped or under repair.
        if state is State.READY and (own := node.state()) in (State.COMING, State.LOST):
            return own
        return state

    def failure(self) -> str:
        failed = (self._listed() or {}).get("state", {}).get("failedData", {})
        return failed.get("error", {}).get("message", "")

    def _state_name(self, resource: dict[str, Any]) -> str:
        return resource.get("state", {}).get("state", "")

    def _image_flags(self, runtime: str) -> list[str]:
        return [f"--node-id={self.launch.name}", f"--runtime-version={runtime}"]

    def deletion(self) -> list[str]:
        return [*super().deletion(), "--force"]


class ExistingTpu(Tpu):
    """The user's own TPU, which is neither created nor deleted."""

    def _is_ours(self, resource: dict[str, Any]) -> bool:
        return True

    def create(self) -> None:
        pass

    def delete(self) -> None:
        pass


def tpu_of(launch: Launch, gcloud: Gcloud) -> Tpu:
    return {"now": Tpu, "queued": QueuedTpu, "existing": ExistingTpu}[launch.provision](
        launch, gcloud
    )
