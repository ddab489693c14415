import numpy as np
import pytest

from adjudge.models.local.artifacts import BASE_REPOSITORY, MULTILINGUAL_EMBEDDER_REPOSITORY, install_embedder
from adjudge.models.local.inference import Embedder, NliModel
from adjudge.models.local.onnx_export import quantise_weights

LONG_PREMISE = " ".join(
    ["I want my money back. The box was damaged. Thanks! It is late and I am not sure what to do."] * 15
)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("int8", 0.5)])
def test_graph_matches_reference_logits(precision, tolerance):
    nli_model = NliModel(BASE_REPOSITORY, precision, "cpu")
    pairs = [("I want my money back.", "The customer asks for a refund."), (LONG_PREMISE, "The box is fine.")]
    # From transformers 5.27 with torch 2.13, in fp32. The second pair uses the logarithmic position buckets.
    expected = [6.5224, -7.8459]

    assert [score.logit for score in nli_model.score_pairs(pairs)] == pytest.approx(expected, abs=tolerance)


def test_quantised_pairs_do_not_overflow_int16():
    matrix = np.random.default_rng(0).normal(size=(768, 2000)).astype(np.float32)

    weights, scales = quantise_weights(matrix)

    pairs = weights.astype(int).reshape(-1, 2, 2000)
    assert 255 * max(pairs.clip(min=0).sum(axis=1).max(), -pairs.clip(max=0).sum(axis=1).min()) < 2**15
    assert np.all(np.abs(weights * scales - matrix) <= 0.501 * scales)


def test_bert_graph_embeds_translations_similarly(multilingual_home, monkeypatch):
    monkeypatch.setenv("ADJUDGE_HOME", str(multilingual_home))
    embedder = Embedder(install_embedder(MULTILINGUAL_EMBEDDER_REPOSITORY))
    texts = ["The cat is asleep.", "Die Katze schläft.", "Interest rates rose again in the last quarter.", "Yes."]

    english_embedding, german_embedding, unrelated_embedding, *_ = embedder.embed_texts(texts * 4)

    assert english_embedding @ german_embedding > 0.9
    assert english_embedding @ unrelated_embedding < 0.3
    assert embedder.embed_texts(texts[:1])[0] == pytest.approx(english_embedding, abs=1e-4)
