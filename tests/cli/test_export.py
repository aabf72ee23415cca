from tests.vector_files import binary_file


def test_an_imported_model_exports(cli, tmp_path):
    source, target = tmp_path / "in", tmp_path / "new/out"
    source.write_bytes(binary_file(["a", "b"], [[1, 0.5], [2, 3]]))
    status, out, _ = cli(
        "export", source, "--format", "word2vec", "--out", target, "--max-words", 1
    )
    assert (status, out, target.read_text()) == (0, "", "1 2\na 1 0.5\n")


def test_the_model_itself_is_never_replaced(cli, tmp_path):
    (tmp_path / "in").write_text("a 1 2\n")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    status, _, err = cli(
        "export", tmp_path / "link", "--format", "word2vec", "--out", tmp_path / "in"
    )
    assert (status, (tmp_path / "in").read_text()) == (2, "a 1 2\n")
    assert "replace the model" in err
