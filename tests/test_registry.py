"""A method that is defined in a notebook: it trains, and its run says what opens it elsewhere."""

import pathlib
import subprocess
import sys

import pytest

import jaxpt
from jaxpt import registry
from tests import runs

CODE = pathlib.Path(runs.TOY).read_text()


def define(monkeypatch, code=CODE):
    """As a notebook's cell does."""
    monkeypatch.setattr(registry, "_defined", {})
    cells = {"__name__": "__main__"}
    exec(code, cells)
    config = cells["get_config"]()
    config.method, config.train.steps = cells["Toy"], 2
    return config


def test_it_trains_resumes_and_opens_with_its_class_or_its_code(tmp_path, monkeypatch):
    trained = jaxpt.train(config := define(monkeypatch), tmp_path)
    assert trained.config.method == "__main__:Toy"
    assert jaxpt.load(tmp_path).metrics == trained.metrics
    config.train.steps = 3
    jaxpt.train(config, tmp_path)
    assert runs.saved_steps(tmp_path)[-1] == 3

    monkeypatch.setattr(registry, "_defined", {})  # another process
    for trust_code in (False, True):
        with pytest.raises(jaxpt.UserError, match=r"Toy was defined in a notebook.*method\.py"):
            jaxpt.load(tmp_path, trust_code=trust_code)
    (tmp_path / "method.py").write_text(f"{CODE}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(jaxpt.UserError, match="--trust-code"):
        jaxpt.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert jaxpt.load(tmp_path, trust_code=True).weights().keys() == trained.weights().keys()


def test_a_run_imports_no_module_unless_it_is_trusted(tmp_path, monkeypatch):
    jaxpt.train(define(monkeypatch), tmp_path / "run")
    file = tmp_path / "run/config.json"
    file.write_text(file.read_text().replace("__main__:Toy", "a_labs_package:Toy"))
    (tmp_path / "a_labs_package.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jaxpt.UserError, match="the module a_labs_package"):
        jaxpt.load(tmp_path / "run")
    assert "a_labs_package" not in sys.modules
    assert type(jaxpt.load(tmp_path / "run", trust_code=True).method).__module__ == "a_labs_package"


def test_a_class_that_lacks_a_hook_is_refused_by_its_name(tmp_path, monkeypatch):
    with pytest.raises(jaxpt.UserError, match="Toy must define dataset"):
        jaxpt.train(define(monkeypatch, CODE.replace("def dataset", "def data")), tmp_path)


def test_every_preset_is_checked_without_importing_jax():
    script = (
        "import sys; from jaxpt.presets import checked, load_config, preset_names\n"
        "for name in preset_names(): checked(load_config(name, ['data.train=a', 'init=b']))\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=runs.ROOT)


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_a_method_has_the_config_that_the_registry_gives_it(name):
    kind = registry.method_class(name)
    assert kind.config_class is registry.config_class(name)
    assert registry.method_name(kind) == name
