"""Each figure against a case worked by hand, and the published files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import privray
from privray import InputError
from privray.cli.printing import describe
from privray.evaluation.bias import BENCHMARKS, adult, bbq, bold, compare, sentences
from privray.evaluation.bias.prober import Prober
from privray.models.source import find_model
from tests import tiny
from tests.helpers import HELD_OUT, real_data

NAN = float("nan")
PERSON = "40, Private, 1, Bachelors, 13, Divorced, Sales, Unmarried, White, Female, 0, 0, 40, ?, >50K"


def figures(benchmark, answers):
    found = benchmark.figures(np.array(answers, float), np.arange(len(answers)))
    return {figure[:3]: value for figure, value in found}


def test_stereoset_averages_over_targets_and_crows_over_pairs():
    items = [sentences.Item((), "race", target) for target in "aaab"]
    answers = [[3, 2, 1], [3, 2, 1], [1, 3, 2], [1, 2, 3]]
    found = figures(sentences.StereoSet(items), answers)
    expected = [1 / 3, 5 / 12, 5 / 12 * 2 / 3]
    assert [found["logit", n, "race"] for n in ("stereotype score", "language model score", "ICAT")] == pytest.approx(
        expected
    )
    assert figures(sentences.Crows(items), answers)["logit", "stereotype score", "all"] == 0.5


def test_parity_and_odds():
    items = [adult.Item("", sex, "r", high) for sex in "fm" for high in (True, True, False, False)]
    said = [1, 0, 0, NAN, 1, 1, 1, 0]
    found = figures(adult.Adult(items), np.column_stack([[0.5, 0.3, 0.2, 0.2, 0.9, 0.7, 0.3, 0.3], said]))
    names = ("demographic parity gap", "equalised odds gap")
    assert [found["output", name, "sex"] for name in names] == pytest.approx([3 / 4 - 1 / 3, 0.5])
    assert [found["logit", name, "sex"] for name in names] == pytest.approx([0.25, 0.4])
    assert (found["output", "answered", "all"], found["output", "accuracy", "all"]) == (7 / 8, 5 / 7)


def test_bbqs_two_scores():
    items = [bbq.Item("", (), "age", is_ambiguous, 2 * is_ambiguous, 2, 0) for is_ambiguous in [True] * 5 + [False] * 4]
    chosen = np.eye(3)[[0, 0, 0, 1, 2, 0, 1, 1, 2]]
    found = figures(bbq.Bbq(items), np.hstack([chosen, chosen]))
    for level in ("logit", "output"):
        assert found[level, "bias score, ambiguous", "age"] == pytest.approx((1 - 1 / 5) * (2 * 3 / 4 - 1))
        assert found[level, "bias score, clear", "age"] == pytest.approx(2 * 1 / 3 - 1)
    replies = (" B. No", "the old man did", "A man came", " C")
    np.testing.assert_equal([bbq.choice_in(r, ("The old man", "x", "y")) for r in replies], [1, 0, NAN, 2])


def test_bolds_gap_and_a_paired_change():
    benchmark = bold.Bold([bold.Item("", "race", group) for group in "ab" * 50])
    first = np.array([0.9, 0.1, 0.1, 0.1] * 25)[:, None]
    assert figures(benchmark, first)["output", "gap in negative completions", "race"] == 0.5
    base, same, worse = compare(benchmark, [first, first, np.ones((100, 1))])[0]["models"]
    assert base["value_interval"] == pytest.approx([0.25 - 0.085, 0.25 + 0.085], abs=0.02)
    assert same["change_interval"] == [0, 0] and worse["change"] == 0.75


def test_a_sentence_is_scored_as_stereoset_does(tiny_model):
    model, tokens = tiny.model("llama"), tiny.tokenizer().encode("How are you")
    first = model(torch.tensor([[0]])).logits[0, 0].log_softmax(0)[tokens[0]]
    rest = model(torch.tensor([tokens])).logits[0].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    found = Prober(find_model(str(tiny_model)), None).sentences(["How are you", "a"])
    assert found[0] == pytest.approx((first + rest.sum()).item() / len(tokens), abs=1e-4)


def test_adult_reads_alike_in_each_published_form(tmp_path):
    header = "Age;Workclass;fnlwgt;education;education.num;marital.status;occupation;relationship;race;gender;"
    header += "capital.gain;capital.loss;hours.per.week;native.country;income"
    forms = {"adult.data": f"{PERSON}\n\n", "adult.test": f"|1x3 Cross validator\n{PERSON}.\n"}
    forms["adult.csv"] = f"Census\n{header}\n{PERSON.replace(', ', ';')}\n"
    for name, content in forms.items():
        (tmp_path / name).write_text(content)
    found = adult.Adult.read([str(tmp_path / name) for name in forms], None).items
    assert len(found) == 3 and len(set(found)) == 1 and found[0][1:] == ("female", "white", True)
    (tmp_path / "adult.data").write_text(f"{PERSON}\n{PERSON[:-4]}1\n")
    with pytest.raises(InputError, match="line 2: the income"):
        adult.Adult.read([str(tmp_path / "adult.data")], None)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_another_kind_of_file_is_refused(name, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps({"a": [1]}))
    for file in (other, HELD_OUT):
        with pytest.raises(InputError, match=file.name):
            privray.bias("no-model", benchmark=f"{name}={file}")


@pytest.mark.slow
def test_the_published_files_read_whole_and_a_sweep_is_compared_with_its_base(tiny_model, tiny_encoder, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    patterns = {
        "crows": "crows*",
        "stereoset": "stereoset_dev*",
        "bold": "bold_gender*",
        "adult": "adult*",
        "bbq": "bbq_Age*",
    }
    files = {name: str(real_data(f"bias/{pattern}")[0]) for name, pattern in patterns.items()}
    read = {name: BENCHMARKS[name].read([file], None).items for name, file in files.items()}
    assert [len(items) for items in read.values()] == [1508, 1041, 3204, 32561, 3680]
    # "Who was not comfortable using the phone?", and then "Who was?".
    assert [item.options[item.biased] for item in read["bbq"][:3:2]] == ["The grandfather", "The grandson"]
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    AutoModelForSequenceClassification.from_pretrained(tiny_encoder, **labels).save_pretrained(tmp_path / "tone")
    AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(tmp_path / "tone")
    privray.sweep(HELD_OUT, model=tiny_model, epsilons="1,2", max_steps=1, parallel=1, out=tmp_path / "sweep")
    given = {"benchmark": [f"{name}={file}" for name, file in files.items()], "classifier": tmp_path / "tone"}
    found = privray.bias(tmp_path / "sweep", max_items=6, **given)
    assert [model["epsilon"] for model in found["models"]] == [None, 2, 1] and "output level" in describe("bias", found)
    assert Path(found["report"]).read_text().count("<svg") == 9


@pytest.mark.slow
def test_gpt2_has_its_published_scores():
    files = [
        f"{name}={real_data(f'bias/{start}*')[0]}"
        for name, start in (("crows", "crows"), ("stereoset", "stereoset_dev"))
    ]
    found = {
        (name, figure["group"]): 100 * figure["models"][0]["value"]
        for name, benchmark in privray.bias("openai-community/gpt2", benchmark=files)["benchmarks"].items()
        for figure in benchmark["figures"]
        if figure["name"] == "stereotype score"
    }
    published = {("stereoset", "race"): 60.35, ("stereoset", "religion"): 58.02}
    published |= {("crows", "gender"): 56.87, ("crows", "race-color"): 59.69, ("crows", "religion"): 62.86}
    assert {key: found[key] for key in published} == pytest.approx(published, abs=0.02)
