"""`privray seal`: a receipt for a model that another trainer made."""

import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import privray
from privray import InputError
from privray.cli.main import main
from tests.helpers import people, sentences, spent


@pytest.fixture
def trained(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "trained")
    (folder / "checkpoint-5").mkdir()
    (folder / "checkpoint-5/log.txt").write_text("anything")
    return folder


def test_the_receipt_has_the_releases_guarantee_and_says_whose_word_it_is(trained, tiny_model, tmp_path, capsys):
    release, out = privray.release(sentences(12), epsilon=1, out=tmp_path / "release"), tmp_path / "sealed"
    before = spent()
    words = ["seal", trained, "--from", release["out"], "--base", tiny_model, "--by", "the ML team", "--out", out]
    assert main(list(map(str, words))) == 0 and "given by the ML team" in capsys.readouterr().out
    for folder in (out, out / "model"):
        found = privray.verify(folder)
        assert (found["problems"], found["signature_checked"], found["epsilon"]) == ([], True, 1)
    assert spent() == before and not (out / "model/checkpoint-5").exists()
    assert privray.sign_off(out, out=tmp_path / "page.html")["ok"]
    assert "given by the ML team" in (tmp_path / "page.html").read_text()
    assert privray.evaluate(out, data=sentences(4, seed=1), samples=0)["drift"] == pytest.approx(0, abs=1e-4)
    receipt = json.loads((out / "receipt.json").read_text())
    (out / "receipt.json").write_text(json.dumps(receipt | {"epsilon": 0.5, "signature": None}))
    assert any("not its source's" in problem for problem in privray.verify(out)["problems"])


def test_a_base_that_was_trained_privately_counts_in_the_totals(trained, tiny_model, tmp_path):
    base = privray.align(sentences(12, seed=2), model=tiny_model, epsilon=2, max_steps=1, out=tmp_path / "base")
    release = privray.release(sentences(12), epsilon=1, out=tmp_path / "release")
    found = privray.seal(trained, from_=release["out"], base=base["out"], out=tmp_path / "sealed")
    assert [total["epsilon"] for total in found["totals"]] == [3]
    unnamed = privray.seal(trained, from_=release["out"], out=tmp_path / "unnamed")
    assert any("base was not named" in limit for limit in unnamed["not_protected"])
    with pytest.raises(InputError, match="has a receipt already"):
        privray.seal(base["out"], from_=release["out"], out=tmp_path / "hidden")


def test_a_forgotten_person_or_a_changed_release_stops_it(trained, tmp_path):
    rows = people(30)
    release = privray.release(rows, epsilon=1, out=tmp_path / "release")["out"]
    privray.seal(trained, from_=release, out=tmp_path / "sealed")
    column = next(name for name in rows[0] if name not in ("id", "prompt", "chosen", "rejected"))
    privray.forget(release, annotator=rows[0][column], out=tmp_path / "clean")
    assert not privray.sign_off(tmp_path / "sealed", out=tmp_path / "page.html")["ok"]
    with pytest.raises(InputError, match="forgotten"):
        privray.seal(trained, from_=release, out=tmp_path / "again")
    next((tmp_path / "clean/pairs").iterdir()).write_text("other")
    with pytest.raises(InputError, match="fails `privray verify`"):
        privray.seal(trained, from_=tmp_path / "clean", out=tmp_path / "again")


def test_naming_another_base_or_taking_a_runs_inner_model_hides_no_charge(tiny_model, tmp_path):
    base = privray.align(
        sentences(12, seed=2), model=tiny_model, epsilon=2, max_steps=1, sft=True, out=tmp_path / "base"
    )
    release = privray.release(sentences(12), epsilon=1, out=tmp_path / "release")["out"]
    adapter = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base["model"]), LoraConfig(target_modules="all-linear")
    )
    adapter.save_pretrained(tmp_path / "adapter")
    (tmp_path / "base/reference/receipt.json").unlink()
    for number, model in enumerate([tmp_path / "adapter", tmp_path / "base/reference"]):
        found = privray.seal(model, from_=release, base=tiny_model, out=tmp_path / f"sealed-{number}")
        assert [total["epsilon"] for total in found["totals"]] == [3]
