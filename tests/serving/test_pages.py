"""The sign-off page, the receipt and the dashboard's mishaps, in a real browser: on a phone and on paper.

With PRIVRAY_TEST_PICTURES set to a folder, each picture and print is kept there to be looked at.
"""

import json
import os
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.sync_api import expect

import privray
from privray.ledger.store import Ledger
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import FEDERATED, Cost, read_receipt
from privray.reports import sign_off
from privray.reports.words import percent
from privray.workflows.serve.options import ServeOptions
from privray.workflows.serve.servable import check_runs
from tests import workers
from tests.api.result_types import typed_results  # noqa: F401
from tests.helpers import numbered, slow
from tests.serving.in_process import TOKEN, chromium, service

# The ordinary words in tables that are drawn on two lines. Names and paths may be.
BROKEN_WORDS = """[...document.querySelectorAll('th, td:not(.name)')].flatMap(cell => [...cell.childNodes])
    .filter(node => node.nodeType == 3)
    .flatMap(node => [...node.data.matchAll(/(?<!\\S)[A-Za-z]{2,14}(?!\\S)/g)].filter(word => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top)).size > 1;
    }).map(word => word[0]))"""
PURPOSE = "Tuning the <b>help desk</b> assistant"


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """A model that holds a person who was forgotten since, one without them, and a DP-SGD run on top of that."""
    folder = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch, workers.alone():
        patch.setenv("PRIVRAY_HOME", str(folder / "home"))
        workers.train_here(patch)
        privray.budget.create("weekly", unit="annotator-votes", epsilon=3, purpose=PURPOSE)
        privray.budget.create("records", unit="record", epsilon=4, delta=1e-5, composition="renyi")
        rows = [row | {"who": f"person {n}"} for n, row in enumerate(numbered(12))]
        privray.release(rows, epsilon=1, annotator_column="who", account="weekly", out=folder / "release")
        privray.align(folder / "release", epsilon=0.5, model=tiny_model, max_steps=1, out=folder / "run")
        privray.forget(folder / "release", annotator="person 2", out=folder / "without")
        privray.align(folder / "without", epsilon=0.5, model=tiny_model, max_steps=1, out=folder / "clean")
        others = [row | {"prompt": f"other {n}"} for n, row in enumerate(numbered(20))]
        options = {"method": "dp-sgd", "epsilon": 1, "account": "records", "max_steps": 1, "batch_size": 20}
        privray.align(others, model=folder / "clean/model", out=folder / "dp-sgd", **options)
    return folder


@pytest.fixture(autouse=True)
def _home(made, home, monkeypatch):
    monkeypatch.setenv("PRIVRAY_HOME", str(made / "home"))


@pytest.fixture(scope="module")
def phone():
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 390, "height": 800})


@pytest.fixture
def page(phone):
    with phone.new_page() as opened:
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors


@pytest.fixture
def url(made, page, _home):
    with service(made / "run", made / "dp-sgd") as address:
        sign_in(page, address)
        yield address


def sign_in(page, address):
    page.goto(address)
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("h1")).to_have_text("Privacy budgets")


def keep(name, make):
    if folder := os.environ.get("PRIVRAY_TEST_PICTURES"):
        Path(folder, name).write_bytes(make())


def assert_fits_a_phone(page, name):
    keep(f"{name}.png", lambda: page.screenshot(full_page=True))
    beyond = "[...document.querySelectorAll('body *')].filter(e => e.getBoundingClientRect().right > 391)"
    assert page.evaluate(f"{beyond}.map(e => e.outerHTML.slice(0, 60))") == []


def assert_prints_on_one_page(page, name):
    for paper in ("A4", "Letter"):
        printed = page.pdf(format=paper)
        keep(f"{name}-{paper}.pdf", printed.__bytes__)
        assert printed.count(b"/Type /Page\n") == 1, paper
    margins = "[...document.styleSheets].flatMap(s => [...s.cssRules]).filter(r => r instanceof CSSPageRule)"
    assert page.evaluate(f"{margins}.map(rule => rule.style.margin)") == ["14mm"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("without", ["at most 73 times in 100", PURPOSE, "no forgotten person", "of its cap of ε = 3"]),
        # The model's own ε is 0.5, and its lineage's is 1.
        ("clean", ["at most 73 times in 100", "The ledger, with the key"]),
        # One record at ε = 1 is one vote at ε = 2, and the model under it adds 1 and protects no text.
        ("dp-sgd", ["on a vote is right at most 95 times", "ε = 3, δ = 3.7", "of the Rényi budget", "verbatim"]),
    ],
)
def test_a_sign_off_page_gives_the_lineages_risk_on_one_page(made, page, tmp_path, name, words):
    assert privray.sign_off(made / name, out=tmp_path / "page.html")["ok"]
    page.goto((tmp_path / "page.html").as_uri())
    for some in words:
        expect(page.locator("article")).to_contain_text(some)
    assert "person 2" not in page.content() and "Do not sign" not in page.content()
    assert_fits_a_phone(page, f"sign-off-{name}")
    assert_prints_on_one_page(page, f"sign-off-{name}")


def test_a_federated_model_of_eight_silos_counts_them_all_and_fits_one_page(made, page):
    own = read_receipt(made / "without")
    silos = [own.model_copy(update={"charge_id": f"{n}" * 9, "account": f"silo {n}"}) for n in range(8)]
    limits = [f"In silo {n}: {limit}" for n in range(8) for limit in own.not_protected]
    whole = silos[0].model_copy(update={"mechanism": FEDERATED, "parents": silos, "not_protected": limits})
    page.set_content(sign_off.page(whole, "federated", sign_off.Checks(None, False), None))
    for some in ("ε = 8 (annotator-votes)", "nearly every time", "Not checked", *limits[-2:]):
        expect(page.locator("article")).to_contain_text(some)
    assert_prints_on_one_page(page, "sign-off-federated")
    exposed = silos[1].model_copy(update={"unit": "none", "charged": Cost(unit="none", epsilon=None, delta=None)})
    text = sign_off.sheet(whole.model_copy(update={"parents": [exposed]}), "", sign_off.Checks(None, False), None)
    assert "Not private" in text and "in 100" not in text


def test_an_edited_folder_or_a_failed_audit_says_not_to_sign(made, tmp_path, monkeypatch):
    shutil.copytree(made / "home", tmp_path / "home")
    monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / "home"))
    folder = shutil.copytree(made / "without", tmp_path / "copy")
    (audits := tmp_path / "home/owner/evaluations").mkdir(exist_ok=True)
    failed = json.dumps({"target": str(folder), "ok": False, "attacks": {"model": {"right": 987654}}})
    for year, expected in ((2000, False), (2999, True)):
        (audits / f"{year}0101T000000.000000.json").write_text(failed)
        assert privray.sign_off(folder, out=(out := tmp_path / f"{year}.html"))["ok"] != expected
        assert ("Do not sign" in out.read_text()) == expected and "987654" not in out.read_text()
    shutil.rmtree(audits)
    (folder / "README.md").write_text("edited")
    assert not privray.sign_off(folder, out=tmp_path / "edited.html")["ok"]
    assert "README.md has changed" in (tmp_path / "edited.html").read_text()
    for out, cause in ((tmp_path / "edited.html", "a new .html"), (folder / "pairs/page.html", "beside")):
        with pytest.raises(privray.InputError, match=cause):
            privray.sign_off(folder, out=out)


def test_an_audit_is_listed_on_the_page_of_what_it_attacked_alone(made, tmp_path):
    rows = [row | {"prompt": f"other {n}"} for n, row in enumerate(numbered(30))]
    privray.audit.membership(made / "dp-sgd", data=rows[:20], held_out=rows[20:])
    for name, is_listed in (("dp-sgd/model", True), ("run", False)):
        privray.sign_off(made / name, out=(out := tmp_path / f"{is_listed}.html"))
        assert ("an attack on membership" in out.read_text()) == is_listed


def test_on_a_phone_an_officer_reaches_the_receipt_and_the_sign_off_and_prints_each_on_one_page(page, url):
    expect(page.locator(".account", has_text="records")).to_contain_text("9 more runs like the latest fit")
    row = page.locator("tr", has_text="weekly")
    expect(row).to_contain_text("Still holds a forgotten person")
    assert_fits_a_phone(page, "overview")
    row.get_by_role("link", name="Receipt").click()
    expect(page.locator("article")).to_contain_text("still holds someone")
    assert "['" not in page.locator("article").inner_text() and "[1]" not in page.locator("article").inner_text()
    assert_fits_a_phone(page, "receipt")
    assert_prints_on_one_page(page, "receipt")
    page.get_by_role("link", name="Sign-off page").click()
    expect(page.locator("article")).to_contain_text("at most 73 times in 100")
    assert_fits_a_phone(page, "dashboard-sign-off")
    assert_prints_on_one_page(page, "dashboard-sign-off")
    page.goto(f"{url}/receipt?model=dp-sgd")
    expect(page.locator("h1")).to_have_text("Privacy receipt")
    assert_prints_on_one_page(page, "receipt-dp-sgd")
    for name in ("records", "weekly"):
        page.goto(f"{url}/account?name={name}")
        expect(page.locator("h1")).to_contain_text(name)
        assert_fits_a_phone(page, f"account-{name}")
    expect(page.locator("tr", has_text="erasure, extending")).to_contain_text(["free", "free"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    erasures = [line for line in download.value.path().read_text().splitlines() if "erasure" in line]
    assert len(erasures) == 2 and all(",annotator-votes,0,0," in line for line in erasures)


def test_a_runs_own_report_fits_a_phone(made, page):
    page.goto((made / "dp-sgd/report.html").as_uri())
    assert_fits_a_phone(page, "report")


def test_a_model_card_counts_the_pairs_trained_on(made, tmp_path, tiny_model, without_ray):
    privray.align(made / "without", model=tiny_model, validation_pairs=3, out=tmp_path / "run")
    card = (tmp_path / "run/model/README.md").read_text()
    assert "trained on 8 pairs" in card and "| pairs in the data | 11 |" in card and "['" not in card


def test_a_model_that_holds_a_forgotten_person_is_not_served_or_signed(made, tmp_path):
    with pytest.raises(privray.InputError, match="still holds someone who was forgotten"):
        check_runs(ServeOptions.parse(runs=[str(made / "run")]))
    assert not privray.sign_off(made / "run", out=tmp_path / "page.html")["ok"]
    assert "Do not sign" in (tmp_path / "page.html").read_text()


def test_an_answer_goes_when_its_model_is_changed_and_a_lost_connection_is_put_in_words(page, url):
    page.get_by_role("link", name="Compare models").click()
    page.get_by_label("Prompt").fill("Hello")
    left, right = page.locator(".side").all()
    begun = f"data: {json.dumps({'choices': [{'delta': {'content': 'Hi'}}]})}\n\n"
    whole = f"{begun}data: {json.dumps({'choices': [], 'usage': {'completion_tokens': 1}})}\n\n"
    for reply, said in (
        (lambda route: route.abort(), "connection to the server was lost"),
        (lambda route: route.fulfill(status=502, body="<html>Bad gateway"), "not ready (HTTP 502)"),
        (lambda route: route.fulfill(body=begun), "connection to the server was lost"),
        (lambda route: route.fulfill(body=whole), "1 tokens in"),
    ):
        page.route("**/v1/chat/completions", reply)
        page.get_by_role("button", name="Send to both").click()
        expect(left.locator("p[role=status]")).to_contain_text(said)
    expect(left.locator("output")).to_have_text("Hi")
    left.locator("select").select_option("dp-sgd")
    expect(left.locator("output, p[role=status]")).to_have_text(["", ""])
    expect(right.locator("output")).to_have_text("Hi")


@pytest.mark.parametrize("path", ["/account", "/receipt?number=x", "/sign-off?model=none", "/elsewhere"])
def test_a_browser_gets_a_page_for_an_error(page, url, path):
    page.goto(url + path)
    expect(page.get_by_role("link", name="Back to the overview")).to_be_visible()
    assert "token" not in page.locator("main").inner_text()


def test_the_overview_shows_erasures_and_which_of_epsilon_and_delta_ran_out(made, page, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVRAY_HOME", str(shutil.copytree(made / "home", tmp_path / "home")))
    privray.budget.create("short of δ", unit="record", epsilon=8, delta=1e-5)
    about = {"text_digest": b"rows", "idempotency_key": "key", "mechanism": "dp-sgd", "output": "run"}
    Ledger().reserve(Guarantee(Unit.RECORD, Decimal(1), Decimal("1e-5")), account="short of δ", **about)
    with service() as address:
        sign_in(page, address)
        weekly, short = (page.locator(".account", has_text=name) for name in ("weekly", "short of δ"))
        expect(weekly.locator(".badge")).to_have_text(["1 erasure to check"])
        expect(short.locator(".badge")).to_have_text(["δ is used up"])
        expect(short).to_contain_text("δ = 1e-05 of 1e-05")
    assert [percent(share) for share in (0, 1e-5, 0.996, 0.99999, 1)] == ["0%", "0.1%", "99.6%", "99.9%", "100%"]


def test_one_model_is_never_compared_with_itself(made, page):
    with service(made / "clean") as address:
        sign_in(page, address)
        page.get_by_role("link", name="Compare models").click()
        expect(page.locator("main")).to_contain_text("To compare it with its base")


@pytest.mark.parametrize("width", [390, slow(700)])
def test_no_word_breaks_in_the_middle_and_a_lineage_keeps_its_headings(made, page, url, width):
    page.set_viewport_size({"width": width, "height": 800})
    for address in (
        url,
        f"{url}/account?name=weekly",
        f"{url}/sign-off?model=dp-sgd",
        (made / "dp-sgd/report.html").as_uri(),
    ):
        page.goto(address)
        expect(page.locator("h1")).not_to_have_text("Sign in")
        assert page.evaluate(BROKEN_WORDS) == [], address
    label = "getComputedStyle(document.querySelector('td[data-label=Account]'), '::before').content"
    assert ("Account" in page.evaluate(label)) == (width == 390)
