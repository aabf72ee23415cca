import json
import shutil
import zlib

import h5py
import numpy as np
import pytest

import jaxpt
from jaxpt.formats.export import export
from jaxpt.methods.elmo import Elmo
from tests import encoders
from tests.elmos import SPEC, new_elmo, random_elmo

CELL = "RNN_1/RNN/MultiRNNCell/Cell1/LSTMCell"


@pytest.fixture
def folder(tmp_path):
    export(random_elmo(), "elmo", tmp_path / "elmo")
    return tmp_path / "elmo"


def edit_options(folder, section, **values):
    options = json.loads((folder / "options.json").read_text())
    options[section] |= values
    (folder / "options.json").write_text(json.dumps(options))


@pytest.mark.parametrize("characters", [261, 262])
def test_an_export_comes_back_by_its_folder_or_either_file(folder, characters):
    edit_options(folder, "char_cnn", n_characters=characters)
    for path in (folder, *folder.iterdir()):
        model = jaxpt.load(path)
        assert model.config.model == SPEC
        for name, array in random_elmo().encoder_weights().items():
            np.testing.assert_allclose(model.weights()[name], array, atol=1e-6, err_msg=name)


def test_models_that_share_a_folder_are_told_apart_by_name(folder):
    for file in list(folder.iterdir()):
        shutil.copy(file, folder / f"small_{file.name}")
    edit_options(folder, "lstm", dim=99)
    assert jaxpt.load(folder / "small_weights.hdf5").config.model == SPEC
    with pytest.raises(jaxpt.UserError, match=r"both options\.json and small_options\.json"):
        jaxpt.load(folder)


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("lstm", {"dim": 7}, r"Cell0/LSTMCell/W_0 with the shape \(8, 28\).*\(8, 24\)"),
        ("lstm", {"n_layers": 3}, "Cell2/LSTMCell/W_0 .*no such array"),
        ("lstm", {"n_layers": 65}, "n_layers cannot be 65"),
        ("lstm", {"cell_clip": 10**400}, "cell_clip cannot be"),
        ("char_cnn", {"n_highway": 65}, "n_highway cannot be 65"),
        ("char_cnn", {"filters": [[1, 1]] * 65}, "filters cannot be"),
        ("lstm", {"n_layers": 1}, "has an array RNN_0/RNN/MultiRNNCell/Cell1"),
        ("lstm", {"projection_dim": None}, "lstm.projection_dim is missing"),
        ("lstm", {"cell_clip": "3"}, "lstm.cell_clip cannot be '3'"),
        ("char_cnn", {"n_highway": 0}, "has an array CNN_high_0"),
        ("char_cnn", {"filters": [[1, 3], [2, 5]]}, "CNN/W_cnn_1"),
        ("char_cnn", {"filters": [3]}, "char_cnn.filters cannot be"),
        ("char_cnn", {"n_characters": 300}, "n_characters cannot be 300"),
    ],
)
def test_options_that_disagree_are_named(folder, section, values, message):
    edit_options(folder, section, **values)
    with pytest.raises(jaxpt.UserError, match=message):
        jaxpt.load(folder)


@pytest.mark.parametrize("kind", ["link", "group", "virtual", "external", "empty", "nan"])
def test_an_array_that_is_elsewhere_or_not_numbers_is_refused(folder, tmp_path, kind):
    other, name = str(shutil.copy(folder / "weights.hdf5", tmp_path / "other")), f"{CELL}/B"
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        name = "RNN_1" if kind == "group" else name
        del file[name]
        if kind in ("link", "group"):
            file[name] = h5py.ExternalLink(other, name)
        elif kind == "virtual":
            layout = h5py.VirtualLayout((24,), "f4")
            layout[:] = h5py.VirtualSource(other, name, (24,))
            file.create_virtual_dataset(name, layout)
        elif kind == "external":
            file.create_dataset(name, (24,), "f4", external=[(other, 0, 96)])
        else:
            file.create_dataset(name, (24,), "f4", np.full(24, np.nan) if kind == "nan" else None)
    cause = "finite numbers" if kind in ("empty", "nan") else "another file"
    with pytest.raises(jaxpt.UserError, match=f"{name}.*{cause}"):
        jaxpt.load(folder)


def test_an_array_that_is_far_larger_than_its_file_is_not_read(folder):
    edit_options(folder, "char_cnn", embedding={"dim": 10**5})
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        del file["char_embed"]
        file.create_dataset("char_embed", (261, 10**5), "f4", chunks=(1, 64))[0, 0] = 1
    with pytest.raises(jaxpt.UserError, match="char_embed is far larger than the file"):
        jaxpt.load(folder)


def repack(file, name, **options):
    values = file.pop(name)[...]
    return file.create_dataset(name, data=values, **options)


def test_gzip_is_read_and_other_packing_is_not(folder):
    expected = jaxpt.load(folder).weights()["words.characters"]
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        repack(
            file, "char_embed", compression="gzip", shuffle=True, fletcher32=True, chunks=(50, 2)
        )
    np.testing.assert_array_equal(jaxpt.load(folder).weights()["words.characters"], expected)
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        repack(file, "char_embed", compression="lzf")
    with pytest.raises(jaxpt.UserError, match="char_embed is packed with something other"):
        jaxpt.load(folder)


@pytest.mark.parametrize("chunk", [24, 10**6])
def test_a_chunk_that_unpacks_to_far_more_than_its_array_is_refused(folder, chunk):
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        dataset = repack(file, f"{CELL}/B", compression="gzip", chunks=(chunk,), maxshape=(None,))
        dataset.id.write_direct_chunk((0,), zlib.compress(bytes(4 * 10**6)))
    with pytest.raises(jaxpt.UserError, match="B is far larger than the file"):
        jaxpt.load(folder)


@pytest.mark.parametrize("names", [["/".join("a" * 33)], range(10_000)], ids=["deep", "many"])
def test_entries_are_limited(folder, names):
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        target = file["char_embed"]
        for name in names:
            file[str(name)] = target
    with pytest.raises(jaxpt.UserError, match="more than 10,000 entries, or groups more than 32"):
        jaxpt.load(folder)


def test_a_cut_or_missing_file_is_named(folder):
    weights = folder / "weights.hdf5"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(jaxpt.UserError, match="cut short"):
        jaxpt.load(folder)
    (folder / "options.json").unlink()
    for path in (folder, weights):
        with pytest.raises(jaxpt.UserError, match=r"ends in options\.json"):
            jaxpt.load(path)


def test_only_elmo_is_exported_and_an_import_does_not_score(folder, tmp_path, cli):
    with pytest.raises(jaxpt.UserError, match="needs an ELMo"):
        export(encoders.vectors(), "elmo", tmp_path / "out")
    status, _, error = cli("eval", folder, "perplexity")
    assert status == 2
    assert "without its softmax" in error


def test_a_network_that_the_files_would_change_is_not_exported(tmp_path):
    model = new_elmo()
    model.module.encoder.stacks[1].skip_connections = False
    with pytest.raises(jaxpt.UserError, match="other hidden states"):
        export(model, "elmo", tmp_path / "out")
    model.module.encoder.words.highways.pop()
    with pytest.raises(jaxpt.UserError, match=r"lacks ELMo's words\.highways\.0"):
        export(model, "elmo", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_subclass_with_the_same_states_is_exported(tmp_path):
    class Same(Elmo):
        pass

    export(new_elmo(Same), "elmo", tmp_path / "out")
    assert jaxpt.load(tmp_path / "out").config.model == SPEC


@pytest.mark.full
def test_the_states_equal_the_originals(real_formats):
    folder = real_formats / "elmo-tiny"
    model = jaxpt.load(folder)
    for number, sentences in enumerate(json.loads((folder / "sentences.json").read_text())):
        with h5py.File(folder / f"lm_embeddings_{number}.hdf5") as file:
            expected = [np.concatenate(file[str(n)][...], -1) for n in range(len(sentences))]
        for ours, theirs in zip(model.embed(sentences, carry_state=True), expected, strict=True):
            np.testing.assert_allclose(ours[-1], theirs, atol=1e-5, rtol=0)
        _, second, first = model.embed([["padding"] * 60, *sentences[1::-1]])
        np.testing.assert_allclose(first[-1], expected[0], atol=1e-5, rtol=0)
        assert np.abs(second[-1] - expected[1]).max() > 0.1

    words = (folder / "vocab_test.txt").read_text().split()
    plain = [word not in ("<S>", "</S>") for word in words]
    with h5py.File(folder / "elmo_token_embeddings.hdf5") as file:
        ours, theirs = model.embed([words])[0][0, :, :16], file["embedding"][...]
    np.testing.assert_allclose(ours[plain], theirs[plain], atol=1e-5, rtol=0)


@pytest.mark.full
def test_an_export_of_the_originals_files_equals_them(real_formats, tmp_path):
    folder = real_formats / "elmo-tiny"
    export(jaxpt.load(folder), "elmo", tmp_path)
    ours, theirs = (json.loads((f / "options.json").read_text()) for f in (tmp_path, folder))
    assert ours == theirs
    with h5py.File(tmp_path / "weights.hdf5") as file, h5py.File(folder / "lm_weights.hdf5") as old:
        names = []
        old.visit(names.append)
        for name in (name for name in names if isinstance(old[name], h5py.Dataset)):
            np.testing.assert_allclose(file[name], old[name], atol=2e-7, rtol=0, strict=True)
