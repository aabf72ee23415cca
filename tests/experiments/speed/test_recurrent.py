import pytest

from experiments.speed import recurrent


@pytest.mark.full
def test_the_comparison_runs(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setitem(recurrent.SIZES, "toy", recurrent.Size(2, 3, 4, 8, projection=4, layers=2))
    recurrent.main(["--sizes", "toy", "--seconds", "0.01"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("| toy, 2 x 3, 2 direction(s) | ")
