from jaxpt.data.corpus import Corpus
from jaxpt.data.store import trained_bpe, trained_wordpiece
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.wordpiece import train_wordpiece


def test_a_vocabulary_is_learnt_once_for_its_text_and_options(tmp_path, monkeypatch):
    (file := tmp_path / "text.txt").write_text("Low lower lowest\n" * 9)
    bpe = ByteBpe.train(Corpus(file).texts(), 260).to_bytes()
    assert trained_bpe(Corpus(file), 260).to_bytes() == bpe
    for lowercase in (True, False):
        plain = train_wordpiece(Corpus(file).texts(), 300, lowercase=lowercase)
        learnt = trained_wordpiece(Corpus(file), 300, lowercase=lowercase)
        assert learnt.to_bytes() == plain.to_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Corpus, "texts")
        assert trained_bpe(Corpus(file), 260).to_bytes() == bpe
    file.write_text("new newer newest\n" * 9)
    assert trained_bpe(Corpus(file), 260).to_bytes() != bpe
