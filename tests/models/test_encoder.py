import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from privray.reward.encoder import Describers, Encoder
from privray.reward.linear import Features


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_private_texts_features_are_the_same_bits_whatever_it_is_embedded_with(dtype, tiny_encoder, tmp_path):
    SentenceTransformer(str(tiny_encoder)).to(dtype).save(str(tmp_path / "encoder"), create_model_card=False)
    texts = [" ".join(["Please restart the printer and try again."] * (1 + n % 5))[n:] for n in range(20)]

    def features(texts):
        encoder = Encoder(Describers.find(str(tmp_path / "encoder"), None), Features(False, 0), may_use_gpu=False)
        return encoder.responses([(("user", "Help"),)] * len(texts), texts)

    together = features(texts)
    for kept in (slice(0, 1), slice(7, 8), slice(0, None, 5)):
        np.testing.assert_array_equal(features(texts[kept]), together[kept])
    exact = SentenceTransformer(str(tmp_path / "encoder")).double().encode(texts[0], normalize_embeddings=True)
    np.testing.assert_allclose(together[0, :-1], exact, atol=1e-5)
