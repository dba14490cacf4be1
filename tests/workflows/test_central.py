import random

import numpy as np
import pytest

import privray
from privray import BudgetError, InputError
from privray.artifacts import publishing
from privray.artifacts.releases import Release
from privray.cli.main import main
from privray.mechanisms import central
from privray.methods.checks import lineage_problems
from privray.privacy.coins import Coins
from privray.privacy.noise import Noise
from privray.privacy.receipt import read_receipt
from privray.reward import fit
from privray.reward.basis import Basis
from privray.workflows.audit import votes as vote_audit
from privray.workflows.audit.options import VoteAuditOptions
from tests import oracles
from tests.helpers import (
    chat,
    crashing,
    files_holding,
    people,
    release_with,
    released,
    spent,
    write_jsonl,
    write_prompts,
)

pytestmark = pytest.mark.coarse_epsilon

OTHER_SIDE = {"a": "b", "b": "a", "tie": "a"}


def votes(count=120, voters=12):
    """Twenty pairs, each voted on many times. The longer response usually wins."""
    rng = random.Random(0)
    return [
        {
            "prompt": f"question {n % 20}",
            "response_a": f"answer {n % 20}" + " and more" * (1 + n % 4),
            "response_b": f"{'az'[n % 2]}n answer {n % 5}",
            "winner": rng.choice(["a"] * 7 + ["b", "tie"]),
            "who": f"voter-{rng.randrange(voters)}",
            "id": n,
        }
        for n in range(count)
    ]


@pytest.fixture
def make(tmp_path, tiny_encoder):
    def release(rows, name="out", key=b"k", **options):
        options = {"method": "central", "epsilon": 1, "encoder": tiny_encoder, "annotator_column": "none"} | options
        options.setdefault("fresh_coins", True)
        release_with(key, write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / name, **options)
        return tmp_path / name

    return release


@pytest.fixture
def noised(monkeypatch):
    """Each sum that reaches the noise, with the noise's scale."""
    calls, real = [], Noise.noised
    monkeypatch.setattr(Noise, "noised", lambda self, *given: calls.append(given) or real(self, *given))
    return calls


def test_a_release_keeps_every_vote_and_the_reward_learns_the_preference(tmp_path, tiny_encoder, capsys):
    data, out = write_jsonl(tmp_path / "d.jsonl", votes(2000, 400)), tmp_path / "out"
    words = f"release {data} --method central --epsilon 2 --annotator-column who --encoder {tiny_encoder} --out {out}"
    assert main(words.split()) == 0 and "a private reward voted" in capsys.readouterr().out
    release, rows = Release.open(out), released(out)
    receipt = release.receipt
    assert (receipt.mechanism, receipt.unit, receipt.epsilon, receipt.delta) == ("central", "annotator-votes", 2, 1e-5)
    assert len(rows) == 2000 and all("more" in row["chosen"] for row in rows) and receipt.parameters["signal"]["z"] > 5
    labels = release.soft_labels()
    assert labels.shape == (2000,) and labels.min() >= 0.5 and 0.6 < labels.mean() < 7 / 8
    assert not release.flip_probabilities().any() and not files_holding(out, "voter-") and spent() == 2
    assert privray.verify(out)["ok"]
    np.save(out / "soft_labels.npy", 1 - labels)
    with pytest.raises(InputError, match="has changed"):
        release.soft_labels()


@pytest.mark.exact_epsilon
@pytest.mark.parametrize("column", ["none", "who"])
def test_real_neighbours_move_the_sum_by_no_more_than_the_noise_pays_for(column, make, noised):
    rows = votes()
    own = [n for n, row in enumerate(rows) if row["who"] == rows[0]["who"]] if column == "who" else [0]
    for side in OTHER_SIDE:
        changed = [row | {"winner": side} if n in own else row for n, row in enumerate(rows)]
        # An export may be sorted by its votes.
        out = make(sorted(changed, key=lambda row: row["winner"]), side, annotator_column=column)
    (first, std), (second, _), (tied, _) = noised
    assert 1.999 < np.linalg.norm(first - second) <= 2 and np.linalg.norm(first - tied) <= 1
    assert 0.99 < oracles.pld_epsilon([(std / 2, 1.0, 1)], read_receipt(out).delta) <= 1 + 1e-6


def test_votes_ties_and_row_order_reach_the_output_through_the_sum_alone(make, monkeypatch):
    monkeypatch.setattr(central, "bounded_sum", lambda features, *_: np.arange(features.shape[1]) - 3.0)
    rows = votes()
    others = (
        [row | {"winner": OTHER_SIDE[row["winner"]]} for row in rows[::-1]],
        [r | {"winner": "tie"} for r in rows],
    )
    first, *rest = (read_receipt(make(own, f"out{n}", annotator_column="who")) for n, own in enumerate([rows, *others]))
    for receipt in rest:
        assert (receipt.parameters, receipt.not_protected[:-1]) == (first.parameters, first.not_protected)
        assert all(receipt.files[name] == first.files[name] for name in first.files if name.endswith(("quet", "npy")))


def test_the_receipt_counts_exposed_rows(make):
    first = {"prompt": chat("hello"), "response_a": "hi", "response_b": "go away", "winner": "a"}
    receipt = read_receipt(make([first, first | {"prompt": chat("hello", "hi", "and?")}], drop_quoting_rows=False))
    assert receipt.parameters["quoted_rows"] == 1 and "quotes" in receipt.not_protected[-1]


def test_too_few_people_for_the_noise_do_not_look_like_success(tiny_encoder, tmp_path):
    found = privray.release(
        votes(), method="central", epsilon=1, protect="person", encoder=tiny_encoder, out=tmp_path / "a"
    )
    assert not found["ok"] and "the noise drowns 12 people" in found["problems"][0]


def test_verify_redoes_the_sums(make):
    receipt = read_receipt(make(votes()))
    assert not lineage_problems(receipt)
    for change in ({"noise_multiplier": 3.6}, {"sensitivity": 1}, {"by_annotator": True}):
        assert lineage_problems(receipt.model_copy(update={"parameters": receipt.parameters | change}))


def test_it_cannot_be_extended_derived_from_swept_or_mixed(make, tmp_path, tiny_model):
    out, data, new = make(votes(), annotator_column="who"), tmp_path / "out.jsonl", tmp_path / "new"
    flipped = privray.release(people(30), epsilon=1, out=tmp_path / "flipped")["out"]
    for call, cause in (
        (lambda: privray.release(data, extend=out, out=new), "cannot be extended"),
        (lambda: privray.release(data, extend=flipped, method="central", out=new), "was made by privdpo"),
        (lambda: privray.release(out, epsilon=0.5, out=new), "cannot be derived from"),
        (lambda: privray.release(flipped, epsilon=1, method="central", out=new), "needs true votes"),
        (lambda: privray.align(out, epsilon=0.5, model=tiny_model, out=new), "cannot be derived from"),
        (lambda: privray.align([flipped, out], model=tiny_model, out=new), "only alone"),
        (lambda: privray.sweep(out, epsilons="1,0.5", model=tiny_model, out=new), "reused in a sweep"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
    assert spent() == 2 and not new.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ties": "drop"}, "would show which rows were ties"),
        ({"already_randomized": True}, "is for --method privdpo"),
        ({"method": "privdpo"}, "--encoder is for --method central"),
        ({"encoder": "./missing"}, "missing"),
    ],
)
def test_bad_options_cost_nothing(options, cause, make):
    with pytest.raises(InputError, match=cause):
        make(votes(), **options)
    assert spent() == 0


@pytest.mark.parametrize("follows_the_text", [True, False])
def test_thumbs_are_judged_by_their_responses_and_not_by_how_many_are_up(follows_the_text, make):
    texts = [f"{'sorry about that' if n % 5 else 'no way at all ok'} {n:04d}" for n in range(3000)]
    labels = [bool(n % 5 if follows_the_text else n % 7) for n in range(3000)]
    rows = [{"prompt": "q", "completion": text, "label": up} for text, up in zip(texts, labels, strict=True)]
    out = make(rows, drop_quoting_rows=False)
    assert (read_receipt(out).facts.signal.z > 3) == follows_the_text
    if follows_the_text:
        assert np.mean([row["label"] == ("sorry" in row["completion"]) for row in released(out)]) > 0.95


def test_its_reward_scores_new_text_and_ranks_synthetic_pairs(make, server, without_pools, tmp_path):
    out = make(votes(2000, 400), epsilon=4)
    reward, rows = privray.rewards(out), released(out)[::100]
    chosen, rejected = (
        reward([row["prompt"] for row in rows], [row[s] for row in rows]) for s in ("chosen", "rejected")
    )
    assert np.greater(chosen, rejected).all()
    made = privray.synth(out, prompts=write_prompts(tmp_path / "p.txt", 8), generator=server.url, out=tmp_path / "set")
    assert (made["unit"], made["epsilon"], spent()) == ("vote", 4, 4) and privray.verify(made["out"])["ok"]
    assert privray.rewards(made["out"])(["q"], ["a"]) == reward(["q"], ["a"])


@pytest.mark.parametrize("labels", [None, ["positive", "negative"]])
def test_a_prior_and_a_language_model_can_give_the_features(labels, make, noised, tiny_model, tiny_encoder, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    settings = {"id2label": dict(enumerate(labels))} if labels else {"num_labels": 1}
    AutoModelForSequenceClassification.from_pretrained(tiny_encoder, **settings).save_pretrained(tmp_path / "prior")
    AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(tmp_path / "prior")
    rows = votes()
    for side in "ab":
        changed = [row | {"winner": side} if row["who"] == rows[0]["who"] else row for row in rows]
        out = make(changed, side, annotator_column="who", encoder=tiny_model, prior=tmp_path / "prior")
    assert 1.999 < np.linalg.norm(noised[0][0] - noised[1][0]) <= 2
    assert read_receipt(out).facts.prior.name == str(tmp_path / "prior")
    after_one, after_another = (privray.rewards(out)([prompt], ["answer"]) for prompt in ("question 1", "other"))
    assert after_one != after_another


def test_a_prior_or_an_encoder_that_is_not_public_or_cannot_score_costs_nothing(
    make, tiny_model, tmp_path, without_ray
):
    run = privray.fit_reward(people(30), method="dpo", model=tiny_model, max_steps=1, out=tmp_path / "run")["out"]
    for options, cause in (({"prior": run}, "must be public"), ({"prior": tiny_model}, "sequence classifier")):
        with pytest.raises(InputError, match=cause):
            make(votes(), **options)
    assert spent() == 0


def test_an_account_with_no_delta_is_refused(make):
    privray.budget.create("pure", unit="vote", epsilon=5, delta=0)
    with pytest.raises(BudgetError):
        make(votes(), account="pure")
    assert spent() == 0


def test_forget_lists_it_as_still_holding_the_person_and_later_ones_leave_them_out(make, tmp_path):
    rows = people(30, each=3)
    out = make(rows, annotator_column="who")
    flipped = privray.release(rows, epsilon=1, annotator_column="who", out=tmp_path / "flipped")["out"]
    found = privray.forget(flipped, annotator="p1", out=tmp_path / "without")
    assert str(out) in [one["out"] for one in found["held_by"]] and "still holds" in privray.verify(out)["warnings"][0]
    assert len(released(make(rows, "later", annotator_column="who"))) == 27


def test_a_rerun_replays_its_noise_only_for_the_very_same_features(make, monkeypatch, home):
    for name in ("same", "other"):
        with crashing(publishing, "seal", after=False):
            make(votes(), name)
    real = Basis.features
    monkeypatch.setattr(Basis, "features", lambda *given: -real(*given))
    make(votes(), "same")
    assert spent() == 2
    # Without the features that the first attempt kept, the sum could differ.
    [kept] = (path for path in home.rglob("features-*") if not path.suffix)
    kept.unlink()
    make(votes(), "other")
    assert spent() == 3


def test_runs_train_on_it_for_free_and_keep_its_mechanism(tmp_path, tiny_model, tiny_encoder, without_ray):
    training = {"model": tiny_model, "max_steps": 2, "batch_size": 4}
    first = privray.align(
        votes(),
        method="central",
        epsilon=1,
        annotator_column="who",
        encoder=tiny_encoder,
        out=tmp_path / "a",
        **training,
    )
    second = privray.fit_reward(first["out"], out=tmp_path / "b", **training)
    for run in (first, second):
        assert (run["mechanism"], run["pairs"], run["delta"]) == ("central", 120, 1e-5)
        assert privray.verify(run["out"])["ok"]
    assert spent() == 1 and "% of the private reward's votes" in (tmp_path / "b/README.md").read_text()
    assert Release.open(tmp_path / "b").soft_labels().tolist() == Release.open(tmp_path / "a").soft_labels().tolist()


def test_a_sweep_pays_in_full_for_each_epsilon_and_once_for_its_seeds(tmp_path, tiny_model, tiny_encoder):
    options = {"methods": "central", "epsilons": "1,2", "seeds": "0,1", "encoder": tiny_encoder, "max_steps": 1}
    options["protect"] = "row"
    data = write_jsonl(tmp_path / "d.jsonl", votes())
    found = privray.sweep(data, model=tiny_model, out=tmp_path / "sweep", parallel=1, **options)
    assert found["ok"] and found["totals"] == [{"unit": "vote", "epsilon": 3, "delta": 2e-5}] and spent() == 3
    assert len({run["source"] for run in found["runs"]}) == 2 and found["curve"] == []


def test_the_audit_adds_up_the_editions_and_catches_noise_that_is_only_enough_for_one(
    tmp_path, tiny_encoder, monkeypatch
):
    options = {"method": "central", "epsilon": 1, "editions": 12, "encoder": tiny_encoder, "canaries": 10}
    options = VoteAuditOptions.parse(target=write_jsonl(tmp_path / "d.jsonl", votes()), protect="row", **options)
    assert vote_audit.run(options, Coins(b"k"))["ok"]
    monkeypatch.setattr(central.CentralPlan, "noise_std", 2 * 3.731)
    assert vote_audit.run(options, Coins(b"k"))["attacks"]["noisy sum"]["disproves_claim"]


def test_the_audit_passes_the_mechanism_and_catches_too_little_noise_or_no_bound(tmp_path, tiny_encoder, monkeypatch):
    def audit():
        options = {
            "method": "central",
            "epsilon": 1,
            "annotator_column": "who",
            "encoder": tiny_encoder,
            "canaries": 40,
        }
        return vote_audit.run(VoteAuditOptions.parse(target=data, **options), Coins(b"k"))

    data = write_jsonl(tmp_path / "d.jsonl", votes())
    found = audit()
    assert found["ok"] and set(found["attacks"]) == {"release", "noisy sum"} and spent() == 0
    assert found["claim_for_a_vote"] == {"unit": "vote", "epsilon": 1, "delta": 1e-5}
    with monkeypatch.context() as patch:
        patch.setattr(central, "unit", lambda parts: parts)
        assert not audit()["ok"]
    monkeypatch.setattr(Noise, "add_gaussian", lambda *_: None)
    # A reward that expects noise and sees none is shrunk until it remembers no canary.
    monkeypatch.setattr(fit, "_FACTORS", np.array([16.0]))
    found = audit()
    assert not found["ok"] and found["attacks"]["release"]["right"] >= 16


def test_a_run_is_audited_by_the_mechanism_that_it_was_paid_for(make, tmp_path, tiny_model, without_ray):
    run = privray.align(make(votes()), model=tiny_model, max_steps=1, out=tmp_path / "run")
    found = privray.audit.votes(run["out"], canaries=10, held_out=people(10))
    assert found["mechanism"] == "central" and set(found["attacks"]) == {"release", "model", "noisy sum"}
