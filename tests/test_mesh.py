import re

import pytest

from jaxpt.sharding import MESH_AXES, mesh_shape
from jaxpt.utils.accelerators import find_accelerator, peak_flops
from jaxpt.utils.errors import UserError


@pytest.mark.parametrize(
    ("sizes", "heads", "batch", "fault"),
    [
        ((-1, 3, 1), 12, 16, "does not fit 8 device"),
        ((-1, -1, 1), None, 16, "does not fit 8 device"),
        ((0, 1, 1), None, None, "does not fit 8 device"),
        ((2, 2, 1), None, 6, "does not fit 8 device"),
        ((1, 1, 8), 12, 16, "does not divide the model's 12 heads"),
        ((-1, 2, 2), 25, 16, "does not divide the model's 25 heads"),
        ((-1, 1, 1), 12, 4, "A batch of 4 does not divide among 8"),
        ((-1, 2, 1), None, 12, "A batch of 12 does not divide among 8"),
    ],
)
def test_a_mesh_is_refused_with_remedies_that_work(sizes, heads, batch, fault):
    asked = dict(zip(MESH_AXES, sizes, strict=True))
    with pytest.raises(UserError, match=fault) as refusal:
        mesh_shape(asked, 8, heads, batch)
    remedies = str(refusal.value).rpartition(". ")[2].split("would work")[:-1]
    assert remedies
    for remedy in remedies:
        changes = {key: int(value) for key, value in re.findall(r"\.(\w+)=(\d+)", remedy)}
        data, fsdp, model = mesh_shape(asked | changes, 8, heads, changes.get("batch_size", batch))
        assert data * fsdp * model == 8


@pytest.mark.parametrize(
    ("name", "google_name", "chips", "hosts"),
    [
        ("v5e-8", "v5litepod-8", 8, 1),
        ("v5e-16", "v5litepod-16", 16, 4),
        ("v4-8", "v4-8", 4, 1),
        ("v5p-128", "v5p-128", 64, 16),
        ("v6e-256", "v6e-256", 256, 64),
    ],
)
def test_accelerators_go_by_either_name(name, google_name, chips, hosts):
    found = find_accelerator(google_name)
    assert found == find_accelerator(name)
    assert (found.name, found.chips, found.hosts) == (name, chips, hosts)


def test_a_device_name_that_begins_another_has_its_own_peak():
    assert peak_flops("TPU v5") > 2 * peak_flops("TPU v5 lite")
    assert peak_flops("cpu") is None
