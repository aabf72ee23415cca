from jaxpt.data.corpus import Corpus
from jaxpt.data.learnt import learnt_bpe, learnt_wordpiece
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.wordpiece_training import train_wordpiece


def test_a_vocabulary_is_learnt_once_for_its_text_and_options(tmp_path, monkeypatch):
    (file := tmp_path / "text.txt").write_text("Low lower lowest\n" * 9)
    bpe = ByteBpe.train(Corpus(file).texts(), 260).to_bytes()
    assert learnt_bpe(Corpus(file), 260).to_bytes() == bpe
    for lowercase in (True, False):
        plain = train_wordpiece(Corpus(file).texts(), 300, lowercase=lowercase)
        learnt = learnt_wordpiece(Corpus(file), 300, lowercase=lowercase)
        assert learnt.to_bytes() == plain.to_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Corpus, "texts")
        assert learnt_bpe(Corpus(file), 260).to_bytes() == bpe
    file.write_text("new newer newest\n" * 9)
    assert learnt_bpe(Corpus(file), 260).to_bytes() != bpe
