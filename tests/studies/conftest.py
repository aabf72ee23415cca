import pytest

from jaxpt import presets


@pytest.fixture
def preset(tmp_path, monkeypatch):
    """Writes the preset `mine`, or a new release of it: another config with some values changed."""
    file, built_in = tmp_path / "presets" / "mine.py", presets.preset_files
    file.parent.mkdir()
    monkeypatch.setattr(presets, "preset_files", lambda: built_in() | {"mine": file})

    def write(config, values):
        overrides = [f"{key}={value}" for key, value in values.items()]
        file.write_text(
            "import jaxpt\n"
            "VARIANTS = ['first', 'other']\n"
            f"get_config = lambda variant: jaxpt.load_config({config!r}, {overrides})\n"
        )

    return write
