"""What the loop shares between pairs, and what it must get right for the fast path to be the model's own."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from privray.models.sizing import ModelSize, PassShape
from privray.runtime.errors import InputError
from privray.training.loop import StageRun
from tests import families, tiny
from tests.helpers import align_with, swapped, write_jsonl

ROWS = [
    {"prompt": f"{topic}, what should I do?", "chosen": f"Try step {a}.", "rejected": f"Try step {b}."}
    for a, b in ((1, 2), (1, 3), (3, 2), (4, 1))
    for topic in ("My printer jams", "The screen is dark", "I lost my password")
]


def test_related_batches_follow_the_text_and_not_the_votes(tiny_model, tmp_path, without_ray, monkeypatch):
    batches, batch = [], StageRun._batch

    def watched(run, rows):
        batches.append([[text.tobytes() for text in (p.prompt, *p.responses)] for p in run.train_set.pairs(rows)])
        return batch(run, rows)

    monkeypatch.setattr(StageRun, "_batch", watched)
    options = {"model": tiny_model, "method": "dpo", "batch_size": 2, "epochs": 1, "learning_rate": 1e-3}
    for name, rows in (("a", ROWS), ("b", [swapped(row) if n % 2 else row for n, row in enumerate(ROWS)][::-1])):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        align_with(b"k", data, tmp_path / name, related_batches=True, **options)
    assert len(batches) == 12 and batches[:6] == batches[6:]
    # Only a batch that is cut across two prompts holds both.
    assert sum(one[0] == other[0] for one, other in batches[:6]) in (3, 6)
    with pytest.raises(InputError, match="Poisson"):
        align_with(b"k", data, tmp_path / "c", model=tiny_model, method="dp-sgd", epsilon=1, related_batches=True)


@pytest.mark.slow
def test_a_bf16_gemma_has_its_own_float32_reference(tmp_path, without_ray, monkeypatch):
    """Loaded in bf16, it rounds its embeddings' scale."""
    families.model("gemma2").bfloat16().save_pretrained(tmp_path / "gemma")
    tiny.tokenizer().save_pretrained(tmp_path / "gemma")
    found = []
    monkeypatch.setattr(StageRun, "run", lambda run, go=StageRun.run: found.append(run) or go(run))
    data = write_jsonl(tmp_path / "a.jsonl", ROWS)
    align_with(b"k", data, tmp_path / "run", model=tmp_path / "gemma", epsilon=1, learning_rate=1e-3, epochs=1)
    own = AutoModelForCausalLM.from_pretrained(tmp_path / "gemma", dtype=torch.float32, attn_implementation="eager")
    [run] = found
    assert run.plan.packed
    expected = tiny.naive_log_probs(own, run.train_set.pairs(range(len(ROWS))))
    torch.testing.assert_close(run.reference, expected.detach(), rtol=0, atol=5e-5)


def test_the_memory_estimate_counts_the_padded_paths_logits():
    def for_more_tokens(kind):
        sizes = tiny.CONFIGS["alibi"][1] | {"vocab_size": 250_000, "intermediate_size": 128}
        size = ModelSize.of(AutoConfig.for_model(kind, **sizes))
        return size.to_train(PassShape(1, 0, 2, 2048), True) - size.to_train(PassShape(1, 0, 2, 1024), True)

    assert for_more_tokens("bloom") > 1024 * 250_000 * (2 + 4) > 100 * for_more_tokens("llama")
