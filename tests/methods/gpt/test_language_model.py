"""The batched, bucketed GPT against GPT-2's formulas in NumPy, one text at a time."""

import json
import math

import numpy as np
import pytest
import scipy.special

import jaxpt
from tests import runs

CONTEXT = 16
SMALL = ["model.dim=16", "model.heads=2", f"model.context={CONTEXT}", "tokenizer.vocab_size=300"]
LONG = "the nab will vad a oak today\nthe neb will vem a oek today\n" * 2

pytestmark = pytest.mark.xdist_group("gpt_language_model")


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    corpus, held_out = runs.write_corpus(folder / "corpus.txt"), folder / "held_out.txt"
    held_out.write_text(LONG)
    evaluator = {"task": "perplexity", "data": str(held_out)}
    settings = [f"data.train={corpus}", "train.steps=60", f"eval.tasks=[{evaluator}]"]
    runs.train("gpt2:tiny", folder / "run", *SMALL, *settings, "optimizer.learning_rate=0.02")
    return folder / "run"


@pytest.fixture(scope="module")
def model(workdir):
    return jaxpt.load(workdir)


def plain_log_probabilities(model, ids):
    weights = {name: np.asarray(array, np.float64) for name, array in model.weights().items()}

    def norm(x, w, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.scale"] + w[f"{name}.bias"]

    def linear(x, w, name):
        return x @ w[f"{name}.kernel"].reshape(x.shape[-1], -1) + w[f"{name}.bias"].ravel()

    table = weights["tokens.embedding"][: model.tokenizer.vocab_size]
    x = table[ids] + weights["positions"][: len(ids)]
    for layer in range(2):
        w = {n.split("blocks.")[1]: a[layer] for n, a in weights.items() if "blocks." in n}
        q1, q2, k1, k2, v1, v2 = np.split(
            linear(norm(x, w, "attention_norm"), w, "attention.qkv"), 6, 1
        )
        future = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
        heads = [
            scipy.special.softmax(q @ k.T / math.sqrt(8) + future, axis=-1) @ v
            for q, k, v in ((q1, k1, v1), (q2, k2, v2))
        ]
        x = x + linear(np.hstack(heads), w, "attention.out")
        h = linear(norm(x, w, "mlp_norm"), w, "mlp.up")
        h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, w, "mlp.down")
    return scipy.special.log_softmax(norm(x, weights, "final_norm") @ table.T, axis=-1)


def test_loglikelihood(model):
    encode, start = model.tokenizer.encode, [model.tokenizer.end_of_text]
    assert len(encode("the nab will")) <= len(encode("the nab wi"))  # joined, the two parts merge
    cases = {
        ("the nab", " will"): (encode("the nab"), encode(" will")),
        ("the nab ", "today a"): (encode("the nab"), encode(" today a")),
        ("the nab wi", "ll"): (encode("the nab wi"), encode("ll")),
        ("", "the"): (start, encode("the")),
        (LONG, "the"): (encode(LONG), encode("the")),
        ("the", ""): (encode("the"), []),
    }
    scores = model.loglikelihood(list(cases))
    for (context, continuation), (score, greedy) in zip(cases.values(), scores, strict=True):
        ids = (context + continuation)[-CONTEXT - 1 :]
        rows = (
            plain_log_probabilities(model, ids[:-1])[-len(continuation) :] if continuation else []
        )
        assert score == pytest.approx(
            sum(r[t] for r, t in zip(rows, continuation, strict=True)), abs=1e-4
        )
        assert greedy == ([row.argmax() for row in rows] == continuation)
    assert [greedy for _, greedy in scores[:2]] == [True, False]
    per_token = model.token_loglikelihoods(list(cases))
    assert list(map(len, per_token)) == [len(ids) for _, ids in cases.values()]
    ids = encode("the nab today a")
    last = plain_log_probabilities(model, ids[:-1])[-1]
    assert per_token[1][-1] == (pytest.approx(last[ids[-1]], abs=1e-4), last.argmax() == ids[-1])


@pytest.mark.parametrize("stride", [5, CONTEXT])
def test_perplexity_scores_each_target_once(cli, model, workdir, stride):
    ids, scores = model.tokenizer.encode(LONG), {}
    assert len(ids) > 2 * CONTEXT
    assert len(ids) % stride
    for start in range(0, len(ids), stride):
        window = ids[start : start + CONTEXT]
        for place, row in enumerate(plain_log_probabilities(model, window)[:-1], start + 1):
            scores.setdefault(place, row[ids[place]])
    file = workdir.parent / "held_out.txt"
    _, output, _ = cli("eval", workdir, "perplexity", "--data", file, "--stride", stride, "--json")
    result = json.loads(output)
    assert result["protocol"]["tokens"] == len(scores)
    expected = math.exp(-np.mean(list(scores.values())))
    assert result["metrics"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    per_word = expected ** (len(ids) / len(LONG.split()))
    assert result["metrics"]["word_perplexity"] == pytest.approx(per_word, rel=1e-3)
    if stride == CONTEXT:  # as the run's own evaluator had it
        assert runs.log_of(workdir)[-1]["perplexity/perplexity"] == pytest.approx(
            expected, rel=1e-4
        )


def test_each_prompt_continues_as_it_would_alone(model):
    prompts = ["the", "the nab will vad a", "", LONG]
    for prompt, found in zip(prompts, model.generate(prompts, max_new_tokens=6), strict=True):
        ids = model.tokenizer.encode(prompt) or [model.tokenizer.end_of_text]
        for _ in range(6):
            ids.append(int(plain_log_probabilities(model, ids[-CONTEXT:])[-1].argmax()))
        assert found == model.tokenizer.decode(ids[-6:])


def test_stop_strings_cut_a_text_as_it_streams(cli, model, workdir):
    (whole,) = model.generate(["the"], 8)
    stop = whole[7:11]  # across two tokens
    expected = whole[: whole.index(stop)]
    assert expected
    assert model.generate(["the"], 8, stop=["never", stop]) == [expected]
    pieces = list(model.stream("the", 8))
    assert (len(pieces), "".join(pieces)) == (8, whole)
    output = cli("generate", workdir, "the", "--max-new-tokens", 8, "--stop", stop)[1]
    assert output == f"the{expected}\n"


def test_beams_find_what_a_plain_search_finds(model):
    prompts = ["the", "the nab will"]
    for prompt, found in zip(prompts, model.generate(prompts, 5, beams=3), strict=True):
        beams = [(0.0, model.tokenizer.encode(prompt))]
        for _ in range(5):
            longer = [
                (total + score, [*ids, token])
                for total, ids in beams
                for token, score in enumerate(plain_log_probabilities(model, ids)[-1])
            ]
            beams = sorted(longer, reverse=True)[:3]
        assert found == model.tokenizer.decode(beams[0][1][-5:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": [""]}, "stop string is empty"),
        ({"beams": 2, "top_k": 5}, "does not sample"),
        ({"beams": 2, "max_new_tokens": CONTEXT + 1}, "at most the model's context"),
    ],
)
def test_generation_mistakes(model, options, message):
    with pytest.raises(jaxpt.UserError, match=message):
        model.generate(["the"], **options)


def test_sampling_follows_the_seed(cli, workdir):
    texts = [cli("generate", workdir, "the", "--top-k", 9, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith("the ")


def test_init_brings_its_architecture_and_tokenizer(model, workdir, tmp_path, capsys):
    settings = [f"data.train={workdir.parent}/held_out.txt", f"init={workdir}", "train.steps=1"]
    for _ in range(2):  # the second time resumes
        continued = runs.train("gpt2:tiny", tmp_path, *settings, "optimizer.learning_rate=0")
    assert "model.dim=16" in capsys.readouterr().err
    assert continued.loglikelihood([("the", " nab")]) == model.loglikelihood([("the", " nab")])


@pytest.mark.full
def test_trains_in_bfloat16_with_another_runs_tokenizer(model, workdir, tmp_path):
    settings = [f"data.train={workdir.parent}/held_out.txt", f"tokenizer.source={workdir}"]
    trained = runs.train(
        "gpt2:tiny", tmp_path, *SMALL, *settings, "precision=bfloat16", "train.steps=30"
    )
    assert trained.tokenizer.encode("the nig") == model.tokenizer.encode("the nig")
    assert {array.dtype.name for array in trained.weights().values()} == {"float32"}
    assert runs.losses_of(tmp_path)[-1][1] < runs.losses_of(tmp_path)[0][1] - 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analogy"], "This model can do: perplexity"),
        (["perplexity", "--strid", "3"], "Did you mean 'stride'"),
        (["perplexity", "--data", __file__, "--stride", "99"], "from 1 to the window"),
    ],
)
def test_eval_mistakes(cli, workdir, arguments, message):
    status, _, error = cli("eval", workdir, *arguments)
    assert status == 2
    assert message in error


@pytest.mark.parametrize(("variant", "count"), [("124m", 124_439_808), ("1558m", 1_557_611_200)])
def test_sizes_are_those_of_the_released_models(variant, count):
    from jaxpt.methods.configs import GptSpec
    from jaxpt.methods.gpt import GptNetwork
    from jaxpt.sharding import AbstractModel

    settings = jaxpt.load_config(f"gpt2:{variant}").model.to_dict()
    spec = GptSpec.of(settings | {"mlp_dim": 4 * settings["dim"]})
    weights = AbstractModel(lambda rngs: GptNetwork(spec, 50257, "float32", rngs)).abstract()
    padding = (50304 - 50257) * spec.dim
    assert sum(weight.size for weight in weights.values()) - padding == count
