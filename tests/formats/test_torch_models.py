import json
import math

import numpy as np
import pytest

import jaxpt
from jaxpt.utils.errors import UserError
from tests import encoders, flairs, runs
from tests.torch_files import write_torch_file


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(hidden_size=10**9), r"rnn\.weight_ih_l0 has shape \(24, 3\)"),
        (lambda saved: saved.update(nlayers=10**9), "claims 1,000,000,000 layers"),
        (lambda saved: saved.update(nlayers=65), "claims 65 layers, and 1 to 64"),
        (lambda saved: saved.update(hidden_size=math.inf), "not a sound Flair model"),
        (lambda saved: saved.update(dropout=math.nan), "its dropout is nan"),
        (lambda saved: saved["state_dict"]["proj.bias"].fill(np.inf), r"proj\.bias holds a value"),
        (lambda saved: saved["state_dict"].update({"proj.bias": [1]}), "not a tensor"),
        (lambda saved: saved.update(nout=None), r"decoder\.weight has shape"),
        (lambda saved: saved.update(recurrent_type="GRU"), "is a GRU"),
        (lambda saved: saved["state_dict"].pop("proj.bias"), r"lacks 'proj\.bias'"),
        (lambda saved: saved["state_dict"].update(other=np.ones(1)), "not account for other"),
        (lambda saved: saved["dictionary"].idx2item.pop(), r"encoder\.weight has shape"),
        (lambda saved: saved.pop("is_forward_lm"), "is a PyTorch file, but"),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(tmp_path, change, message):
    change(saved := flairs.saved_model(nout=4))
    with pytest.raises(UserError, match=message):
        jaxpt.load(write_torch_file(tmp_path / "lm.pt", saved))


def test_coves_layers_are_limited(tmp_path):
    state = {f"weight_ih_l{layer}": np.ones(1) for layer in [*range(65), "0_reverse"]}
    with pytest.raises(UserError, match="65 layers, and at most 64"):
        jaxpt.load(write_torch_file(tmp_path / "cove.pth", state))


def test_only_a_forward_model_with_its_decoder_scores_text(tmp_path, cli):
    flairs.write_model(tmp_path / "backward.pt", forward=False)
    saved = flairs.saved_model()
    del saved["state_dict"]["decoder.weight"], saved["state_dict"]["decoder.bias"]
    write_torch_file(tmp_path / "headless.pt", saved)
    for name in ("backward.pt", "headless.pt"):
        status, _, error = cli("generate", tmp_path / name, "a")
        assert status == 2
        assert "reads only backward, or was saved without its decoder" in error


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "logged", "streamed"), [("valid", 3.9809, 1.37791), ("test", 4.3803, 1.46035)]
)
def test_flairs_own_model_has_the_perplexity_of_its_log(real_formats, cli, name, logged, streamed):
    folder = real_formats / "flair-lm"
    text = (folder / f"{name}.txt").read_text()
    width = len(text) // 10  # its trainer reads ten rows, and divides by all their characters
    rows = [text[start : start + width] for start in range(0, 10 * width, width)]
    scores = jaxpt.load(folder / "best-lm.pt").rolling_loglikelihood(rows)
    assert math.exp(-sum(s for s, _ in scores) / (10 * width)) == pytest.approx(logged, abs=1e-4)

    data = folder / f"{name}.txt"
    _, output, _ = cli("eval", folder / "best-lm.pt", "perplexity", "--data", data, "--json")
    perplexity = json.loads(output)["metrics"]["perplexity"]
    assert math.log(perplexity) == pytest.approx(streamed, abs=1e-5)


@pytest.mark.full
def test_a_tagger_over_vectors_and_both_files_opens_without_them(tmp_path):
    files = [encoders.write_vectors(tmp_path / "glove.txt"), tmp_path / "f.pt", tmp_path / "b.pt"]
    forward = flairs.write_model(files[1], "old")
    backward = flairs.write_model(files[2], forward=False)
    random = np.random.default_rng(0)
    data = encoders.write_tagged(tmp_path / "tags.txt", [encoders.story(random, 2)] * 4)
    keys = [f"init=[{','.join(map(str, files))}]", f"data.train={data}", "data.valid_share=0"]
    runs.train("tag", tmp_path / "run", *keys, "train.steps=2", "head.dim=4", "train.batch_size=4")
    for file in files:
        file.unlink()
    tagger = jaxpt.load(tmp_path / "run")
    assert len(list(tagger.predict_file(data))) == 4
    for name, saved in (("1.forward", forward), ("2.backward", backward)):
        found = tagger.encoder_weights()[f"members.{name}.lstms.0.recurrent_kernel"]
        np.testing.assert_array_equal(found, saved["state_dict"]["rnn.weight_hh_l0"].T)
