"""What `jaxpt plan` asks of a task: a step that can be traced without any data."""

import numpy as np
import pytest

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.registry import method_class
from jaxpt.sharding import AbstractModel
from jaxpt.training.step import GradientStep


@pytest.mark.full
@pytest.mark.parametrize("preset", ["glue:mnli", "glue:stsb", "race", "squad", "conll2003"])
def test_the_largest_step_needs_no_data(preset, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("jaxpt.data.catalogue.locate", None)
    config = jaxpt.load_config(preset, ["precision=float32"])
    kind, encoder = method_class(config.method), WordEmbeddings(["a", "b"], np.eye(2, 8))
    task = kind(config, kind.stand_in_assets(config, Pretrained((encoder,))))
    batch = task.stand_in_batch()
    assert len(batch["real"]) == config.train.batch_size
    assert any(config.encoder.max_length in array.shape for array in batch["inputs"].values())
    assert GradientStep(task, task).flops(AbstractModel(task.build).abstract(), batch) > 0
