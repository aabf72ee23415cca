import jax
import pytest
from jax._src import hardware_utils

from jaxpt.utils import devices


@pytest.fixture
def said(monkeypatch, capsys, tmp_path):
    def on(*, gpu=False, tpus=0, driver="580.65.06", platforms=None, visible="0"):
        (file := tmp_path / "version").write_text(
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Thu Mar 14 2024\n"
            "GCC version:  gcc version 12.2.0\n"
        )
        jax.devices()
        monkeypatch.setattr(devices, "_NVIDIA_DRIVER", file)
        monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: gpu)
        monkeypatch.setattr(
            hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (tpus, None)
        )
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        before = jax.config.values["jax_platforms"]
        jax.config.update("jax_platforms", platforms)
        try:
            devices.name_devices()
        finally:
            jax.config.update("jax_platforms", before)
        first, _, rest = capsys.readouterr().err.partition("\n")
        assert first == f"Device: {jax.device_count()} x CPU"
        return rest

    return on


def test_a_fall_back_comes_with_the_extra_that_suits_the_machine(said):
    assert "NVIDIA GPU, but JAX fell back" in said(gpu=True)
    assert "'.[cuda]'" in said(gpu=True)
    assert "'.[cuda12]'" in said(gpu=True, driver="550.54.15")
    assert "'.[tpu]'" in said(tpus=4)


def test_a_cpu_that_was_chosen_or_is_all_there_is_gets_no_warning(said):
    assert not said()
    assert not said(gpu=True, tpus=4, platforms="cpu")
    assert not said(gpu=True, visible="")
