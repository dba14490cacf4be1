import json
import math
import random
import re
import shlex
from pathlib import Path

import pytest

import privray
from privray.cli.main import _parser, main
from privray.jobs.sending import without_owners_figures
from privray.workflows.plan import forecast
from tests import oracles
from tests.api.result_types import typed_results  # noqa: F401
from tests.helpers import files_holding, numbered, write_jsonl


def test_a_vote_plan_gives_the_flip_rate_and_the_effective_sample_size(home, capsys):
    assert main(["plan", "--rows", "10000", "--epsilon", "1"]) == 0
    assert "26.9%" in capsys.readouterr().out
    found = privray.plan(rows=10_000, epsilon=1, epochs=5)
    assert found["flip_probability"] == pytest.approx(1 / (1 + math.e))
    assert found["effective_sample_size"] == pytest.approx(10_000 * math.tanh(0.5) ** 2)
    assert privray.plan(rows=10_000, epsilon=1, epochs=5, method="duchi")["effective_sample_size"] < 150
    assert not home.exists()


@pytest.mark.slow
def test_a_dp_sgd_plan_gives_the_noise_that_meets_epsilon(capsys):
    words = "plan --rows 50000 --epsilon 3 --method dp-sgd --batch-size 500 --epochs 2 --sft"
    assert main([*words.split(), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["steps"], found["sampling_rate"], found["delta"]) == (400, 0.01, 2e-6)
    assert 2.98 < oracles.pld_epsilon([(found["noise_multiplier"], 0.01, 400)], 2e-6) <= 3
    assert main(words.split()) == 0
    assert "A larger --batch-size" in capsys.readouterr().out


@pytest.mark.parametrize("epsilon", [0.5, 4, 12])
def test_the_advised_cap_keeps_the_most_information(epsilon):
    options = {"rows": 100_000, "annotators": 1000, "epsilon": epsilon}
    sizes = {cap: privray.plan(max_per_annotator=cap, **options)["effective_sample_size"] for cap in range(1, 20)}
    assert privray.plan(**options)["best_max_per_annotator"] == max(sizes, key=sizes.get)


def test_the_advice_names_central_only_where_it_would_win():
    def names_central(rows, **options):
        return any("--method central" in line for line in privray.plan(rows=rows, **options)["advice"])

    assert names_central(84_000, annotators=3800, epsilon=1) and names_central(10_000, epsilon=0.5)
    assert not names_central(400, epsilon=1) and not names_central(10_000, epsilon=6)


def tastes(count, people, *, kindness=0.8, by_prompt=False):
    """A tenth are ties. Otherwise "kind" wins with a chance of `kindness`, or each prompt's own word always does."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        prompt = rng.randrange(40)
        good, bad = rng.sample([f"p{prompt}a", f"p{prompt}b"], 2) if by_prompt else ("kind", "curt")
        winner = "ab"[good > bad] if by_prompt else "ab"[rng.random() > kindness]
        a, b = (f"{word} secret {rng.randrange(10**7, 10**8)}" for word in (good, bad))
        row = {"prompt": f"question {prompt}", "response_a": a, "response_b": b, "who": rng.randrange(people)}
        rows.append(row | {"winner": "tie" if rng.random() < 0.1 else winner})
    return rows


@pytest.mark.slow
def test_a_forecast_counts_ties_and_people_and_follows_epsilon(tmp_path, home, capsys):
    rows = tastes(6000, 600)
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    assert main(["plan", str(data), "--epsilons", "0.001,1,20", "--annotator-column", "who"]) == 0
    said = capsys.readouterr().out
    assert "for the data's owner" in said and "secret" not in said and not files_holding(home, "secret")
    result = json.loads(Path(said.split("folder: ")[1].split()[0]).read_text())
    found, (faint, _, plain) = result["forecast"], result["forecast"]["epsilons"]
    assert (result["rows"], result["annotators"], result["unit"]) == (6000, 600, "annotator-votes")
    assert found["ties"] == sum(row["winner"] == "tie" for row in rows) and found["longer_wins"] == 0.5
    assert found["no_privacy_interval"][0] < 0.8 < found["no_privacy_interval"][1] < 0.83
    assert max(faint["flipped"], faint["central"]) < 0.7 and min(plain["flipped"], plain["central"]) > 0.77
    assert plain["choose"] == "privdpo" and privray.budget.list()["accounts"] == []


def test_a_forecast_chooses_central_where_the_cap_throws_most_votes_away():
    result = privray.plan(tastes(9000, 600, kindness=0.6), epsilon=0.5, annotator_column="who")
    assert (
        result["forecast"]["epsilons"][0]["choose"] == "central"
        and "--method central --epsilon 0.5" in result["decision"]["command"]
    )


@pytest.mark.slow
def test_a_plan_ends_in_the_same_decision_twice_and_its_command_parses(tmp_path, capsys):
    data = write_jsonl(tmp_path / "my votes.jsonl", tastes(6000, 600))
    first, second = (privray.plan(data, annotator_column="who") for _ in range(2))
    decision = first["decision"]
    assert (first["forecast"], decision) == (second["forecast"], second["decision"])
    assert (decision["protect"], decision["epsilon"], decision["too_few_people"]) == ("person", 0.5, False)
    assert decision["best_guess"] == pytest.approx(0.6225, abs=1e-4) and decision["agreement"] > 0.77
    values = vars(_parser().parse_args(shlex.split(decision["command"])[1:]))
    options = values.pop("command").options.parse(**values)
    assert (options.data, options.annotator_column, options.epsilon) == ([str(data)], "who", 0.5)


def test_a_plan_says_when_there_are_too_few_people(tmp_path, capsys):
    assert main(["plan", str(write_jsonl(tmp_path / "d.jsonl", tastes(400, 12))), "--annotator-column", "who"]) == 0
    assert "Decision: too few people. With 12," in capsys.readouterr().out


@pytest.mark.slow
def test_a_sample_forecasts_what_all_the_rows_do(monkeypatch):
    rows = tastes(12_000, 10, kindness=0.65)
    whole = privray.plan(rows, epsilon=0.2)["forecast"]
    monkeypatch.setattr(forecast, "_SAMPLED_ROWS", 3000)
    sampled = privray.plan(rows, epsilon=0.2)["forecast"]
    assert (whole["sampled_rows"], sampled["sampled_rows"]) == (12_000, 3000)
    for name in ("flipped", "central"):
        assert sampled["epsilons"][0][name] == pytest.approx(whole["epsilons"][0][name], abs=0.025)


def test_a_forecast_holds_prompts_out_and_stays_out_of_a_clusters_log(home):
    result = privray.plan(tastes(1500, 10, by_prompt=True), epsilon=5)
    assert result["forecast"]["no_privacy"] < 0.75 and result["saved"].startswith(str(home / "owner"))
    assert set(without_owners_figures({"command": "plan", **result})) == {"command", "saved", "withheld"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": numbered(9), "epsilon": 1}, "needs votes on 10"),
        ({"rows": 30}, "epsilon is required"),
        ({"data": numbered(30), "epsilon": 1, "epsilons": "1,2"}, "not both"),
        ({"data": numbered(30), "epsilon": 1, "rows": 30}, "rows is counted from the data"),
        ({"rows": 30, "epsilons": [1, 2]}, "epsilons is for a forecast"),
        ({"rows": 30, "epsilon": 1, "annotator_column": "who"}, "annotator_column is for a forecast"),
    ],
)
def test_a_plan_refuses_what_it_cannot_use(options, cause):
    with pytest.raises(privray.InputError, match=cause):
        privray.plan(**options)


def test_a_central_plan_gives_the_noise_that_meets_epsilon():
    found = privray.plan(rows=84_000, annotators=20_000, epsilon=1, method="central")
    assert (found["unit"], found["delta"]) == ("annotator-votes", 5e-6)
    assert 0.99 < oracles.pld_epsilon([(found["noise_multiplier"], 1.0, 1)], 5e-6) <= 1 + 1e-6


def test_a_plan_says_how_many_such_runs_fit_an_account():
    run = {"rows": 1000, "method": "dp-sgd", "epsilon": 1, "batch_size": 100, "max_steps": 30}
    for composition, count in (("sum", 1), ("renyi", 12)):
        privray.budget.create(composition, unit="record", epsilon=4, delta=1e-5, composition=composition)
        assert privray.plan(account=composition, **run)["runs_left"] == count


@pytest.mark.long
def test_it_says_what_fits_a_card(tmp_path, capsys):
    # Llama 3.1 8B's sizes: 8.03 billion weights, of which 6.98 billion are in the layers.
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    full, lora, qlora = privray.plan(rows=1000, epsilon=1, model=tmp_path, gpu_memory=80)["memory"]
    assert not full["fits"] and full["bytes_each"] > 16 * 8.03e9 and full["fewest_gpus"] > 1
    assert lora["bytes_each"] - qlora["bytes_each"] == pytest.approx(6.98e9 * (2 - 4.5 / 8), rel=0.01)
    assert main(["plan", "--model", str(tmp_path), "--gpu-memory", "20"]) == 0
    assert re.search(r"\n  LoRA .* does not fit.*\n  QLoRA .* fits, with --quantize nf4", capsys.readouterr().out)
    with pytest.raises(privray.InputError, match="gpu_memory needs model"):
        privray.plan(gpu_memory=24)


@pytest.mark.long
def test_it_models_the_hours_and_checks_a_spec_with_no_cluster(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    found = privray.plan(model=tmp_path, rows=100_000, workers=8)
    # A reference pass and a training one are 8 FLOPs a weight and token, and an H100 does under 10¹⁵ a second.
    least = 8 * 7.5e9 * 100_000 * 819 / 1e15 / 3600
    assert least < found["gpu_hours"] == 8 * found["hours"] < 3 * least and "modelled" in found["modelled"]
    assert privray.plan(model=tmp_path, rows=100_000, workers=8, method="dp-sgd")["hours"] > 2 * found["hours"]
    assert main(["plan", "--model", str(tmp_path), "--rows", "1000", "--workers", "8"]) == 0
    assert "GPU hours and 2" in capsys.readouterr().out

    options = {"data": "s3://far/away", "model": str(tmp_path), "epsilon": 1, "out": "s3://far/run"}
    (spec := tmp_path / "spec.yaml").write_text(
        json.dumps({"gpus": 8, "steps": [{"command": "align", "options": options}]})
    )
    assert privray.submit(spec, check=True)["steps"][0]["workers"] == 8
    with pytest.raises(privray.InputError, match="needs about"):
        privray.submit(spec, check=True, set=["workers=1"])
