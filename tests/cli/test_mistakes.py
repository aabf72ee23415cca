"""What a new user types, and the way out that the message gives."""

import subprocess
import sys

import pytest

from tests import encoders, runs

LOCKED = "import jaxpt\ndef get_config():\n  jaxpt.load_config('bert').objective.mine = 1"


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train gpt2-tiny --workdir run", "gpt2:tiny"),
        ("train gpt2:tiny --workdir run lr=1e-3", "'optimizer.learning_rate'"),
        ("train gpt2:tiny --workdir run optimizer.learning_rate=1e-3,3e-3", "jaxpt sweep"),
        ("train locked.py --workdir run", "line 3: there is no key 'mine'. Add a new one under"),
        ("eval vectors.txt rows.csv", "--data"),
        ("predict grid rows.csv", "trials/0001"),
        ("predict vectors.txt rows.csv --keep name", "no column 'name'"),
        ("predict vectors.txt rows.csv --keep name", "give --keep the names"),
        ("predict vectors.txt rows.csv --keep text --format text", "jsonl or csv"),
    ],
)
def test_the_message_gives_the_remedy(cli, tmp_path, monkeypatch, command, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid").mkdir()
    for name, text in {"locked.py": LOCKED, "rows.csv": "text\na", "grid/sweep.json": ""}.items():
        (tmp_path / name).write_text(text)
    encoders.write_vectors(tmp_path / "vectors.txt")
    status, _, error = cli(*command.split())
    assert status == 2
    assert remedy in error


def test_a_mistyped_key_or_choice_is_reported_before_jax_is_imported():
    slips = {
        "train gpt2:tiny --workdir run model.dimm=8": "'model.dim'",
        "plan gpt2:tiny --accelerator v5e-8 model.dimm=8": "'model.dim'",
        "train gpt2:tiny --workdir run model.activation=gleu": "Did you mean 'gelu'",
        "train word2vec --workdir run optimizer.name=adam": "sgd, adagrad",
        "train tag --workdir run head.kind=bilstmcrf": "Did you mean 'bilstm_crf'",
        "train glove --workdir run eval.tasks=[analgy]": "'analogy'",
        "plan gpt3:tiny --accelerator v5e-8 schedule.name=cosin": "'cosine'",
        "plan gpt2:tiny --accelerator v5e-9": "v5e-8",
        "list gpt2:tine": "'tiny'",
        "export model --format word2vek --out vectors.txt": "word2vec-binary",
        "eval model analgy": "'analogy'",
        "eval model analogy --objektive 3cosmul": "'objective'",
        "eval model perplexity --strid 8": "'stride'",
        "eval model lambada --promt x": "'prompt'",
        "eval model similarity --data simlex99": "'simlex999'",
        "eval model lambada --mesh fspd=2": "fsdp=4",
        "predict model ssst2:test": "does not exist",
        "embed model lines.txt --out features.npp": ".npz",
        "neighbors model king --plot map.pgn": ".png",
        "attention model text --out map.pgn": ".png",
        "data show wikitex-2": "'wikitext-2'",
    }
    script = f"""
import contextlib, io, sys
from jaxpt.cli import main
for command, remedy in {slips!r}.items():
    with contextlib.redirect_stderr(io.StringIO()) as error, contextlib.suppress(SystemExit):
        main(command.split())
    assert remedy in error.getvalue(), (command, error.getvalue())
    assert "jax" not in sys.modules, command
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=runs.ROOT)
    assert done.returncode == 0, done.stderr.decode()


def test_the_launcher_is_not_taken_for_a_misspelling(cli, capsys):
    with pytest.raises(SystemExit):
        cli("launch")
    assert "python -m launch" in capsys.readouterr().err


def test_a_misspelt_command(cli, capsys):
    with pytest.raises(SystemExit):
        cli("trian")
    assert "Did you mean 'train'" in capsys.readouterr().err


def test_a_table_asks_for_trust_before_it_trains(cli, tmp_path):
    table = runs.ROOT / "examples" / "against_bert.py"
    command = "table", table, "--scale", "smoke", "--workdir", tmp_path, "--dry-run"
    assert "--trust-code" in cli(*command)[2]
    assert "--trust-code" not in cli(*command, "--trust-code")[2]
