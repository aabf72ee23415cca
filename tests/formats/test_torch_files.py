import os
import pickle
import zipfile

import numpy as np
import pytest

from jaxpt.formats import torch_files as pickles
from jaxpt.formats.torch_files import is_torch_file, read_torch_file
from jaxpt.utils.errors import UserError
from tests.torch_files import CRAFTED, Storage, View, write_torch_file

each_container = pytest.mark.parametrize("container", ["old", "zip"])
TWELVE = np.arange(12, dtype=np.float32)


@each_container
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_one_storage_are_read(tmp_path, container, protocol):
    storage = Storage(TWELVE)
    content = {
        "transposed": View(storage, 6, (3, 2), (1, 3)),
        "scalar": View(storage, 11, (), ()),
        "plain": [b"\xff", b"", "é", 1.5, None],
    }
    path = write_torch_file(tmp_path / "model", content, container, protocol)
    assert is_torch_file(path)
    found = read_torch_file(path)
    assert found["transposed"].tolist() == [[6, 9], [7, 10], [8, 11]]
    assert found["scalar"] == 11
    assert found["plain"] == content["plain"]


@each_container
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_name_outside_the_list_is_refused_and_not_run(tmp_path, container, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = write_torch_file(tmp_path / "model.pt", [TWELVE, MakesFolder()], container, protocol)
    with pytest.raises(UserError, match=r"model\.pt was not opened: it names '\w+\.mkdir'"):
        read_torch_file(path)
    assert not (tmp_path / "ran").exists()


@each_container
@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (View(Storage(TWELVE, claimed=2**40), 0, (12,), (1,)), "larger than the file"),
        (View(Storage(TWELVE, claimed=13), 0, (12,), (1,)), "another size|ends within"),
        (View(Storage(TWELVE), 1, (3, 4), (4, 1)), "does not fit"),
        (View(Storage(TWELVE), 0, (2**20, 2**20), (0, 0)), "does not fit"),
        (View(Storage(TWELVE), 0, (3,), (-1,)), "natural number"),
        (View(Storage(TWELVE), -1, (3,), (1,)), "natural number"),
        (View(Storage(TWELVE), 0, (1,) * 33, (1,) * 33), "more than 32 axes"),
        (View(TWELVE, 0, (12,), (1,)), "has no storage"),
        ([np.ones(1000)] * 20, "more than 8 times its size"),
    ],
)
def test_false_sizes_are_refused(tmp_path, container, view, cause):
    with pytest.raises(UserError, match=cause):
        read_torch_file(write_torch_file(tmp_path / "model.pt", view, container))


@each_container
def test_a_file_cut_anywhere_is_called_damaged(tmp_path, container):
    whole = write_torch_file(tmp_path / "whole.pt", {"a": TWELVE}, container).read_bytes()
    for length in range(60, len(whole), 7):
        (tmp_path / "cut.pt").write_bytes(whole[:length])
        assert is_torch_file(tmp_path / "cut.pt")
        with pytest.raises(UserError, match=r"cut\.pt is a damaged PyTorch file"):
            read_torch_file(tmp_path / "cut.pt")


def write_pickle(path, content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("model/data.pkl", content)
    return path


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_plain_data_is_read_as_pickle_reads_it(tmp_path, protocol):
    shared = [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {}, {"a": None}, [True], False, -0.5]
    numbers = [sign * 2**power for power in (0, 8, 16, 31, 100) for sign in (1, -1)]
    texts = [f"é{number}" * (number % 90) for number in range(1200)]
    content = {"twice": [shared, shared], b"\xff" * 300: numbers, "texts": texts + texts}
    path = write_pickle(tmp_path / "model.pt", pickle.dumps(content, protocol))
    assert read_torch_file(path) == content


def test_python_2s_text_and_ordered_dictionary_are_read(tmp_path):
    content = (
        b"\x80\x02ccollections\nOrderedDict\nq\x01]q\x02]q\x03(U\x02\xc3\xa9K\x07ea\x85Rq\x04."
    )
    assert pickle.loads(content, encoding="utf-8") == {"é": 7}
    assert read_torch_file(write_pickle(tmp_path / "model.pt", content)) == {"é": 7}


def test_a_huge_memo_index_allocates_nothing(tmp_path):
    content = b"K\x07r\xff\xff\xff\xffj\xff\xff\xff\xff\x86."
    assert read_torch_file(write_pickle(tmp_path / "model.pt", content)) == (7, 7)


@pytest.mark.parametrize("name", CRAFTED)
def test_a_crafted_pickle_meets_a_limit(tmp_path, name, monkeypatch):
    monkeypatch.setattr(pickles, "_MAX_STEPS", 20_000)  # the fuzz test has the real limit
    content, cause = CRAFTED[name]
    with pytest.raises(UserError, match=cause):
        read_torch_file(write_pickle(tmp_path / "model.pt", content))


@each_container
def test_the_limit_on_bytes_is_for_the_pickle_and_not_the_tensors(tmp_path, container, monkeypatch):
    monkeypatch.setattr(pickles, "_MAX_BYTES", 1 << 20)
    values = np.arange(1 << 19)
    found = read_torch_file(write_torch_file(tmp_path / "model.pt", values, container))
    np.testing.assert_array_equal(found, values)
    with pytest.raises(UserError, match="takes more than 1 MiB"):
        read_torch_file(write_torch_file(tmp_path / "model.pt", "a" * 2**20, container))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_compressed_entry_is_not_unpacked(tmp_path, method):
    with pytest.raises(UserError, match=r"data\.pkl is compressed"):
        read_torch_file(write_pickle(tmp_path / "model.pt", b"N.", method))


def test_other_files_are_not_taken_for_pytorchs(tmp_path):
    (tmp_path / "vectors.pt").write_text("the 0.1 0.2\n")
    with zipfile.ZipFile(tmp_path / "vectors.zip", "w") as archive:
        archive.writestr("glove/vectors.txt", "the 0.1 0.2\n")
    assert not any(is_torch_file(path) for path in [tmp_path, *tmp_path.iterdir()])


@pytest.mark.full
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_what_pytorch_saves_is_read(tmp_path, zipped, protocol):
    torch = pytest.importorskip("torch")
    tensors = torch.nn.LSTM(2, 3).state_dict()
    grid = torch.arange(12).reshape(3, 4)
    tensors.update(
        part=grid.T[1:, ::2],
        half=grid.half(),
        brain=grid.bfloat16(),
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(grid.double()),
    )
    path = tmp_path / "model.pt"
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert is_torch_file(path)
    found = read_torch_file(path)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name].astype(float), tensor.detach().double())

    torch.save(torch.nn.Linear(2, 3), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="was not opened"):
        read_torch_file(path)
