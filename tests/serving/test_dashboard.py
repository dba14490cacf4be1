"""The dashboard in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import privray
from tests.helpers import numbered

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'


@pytest.fixture
def page(site):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, seen = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", lambda error: seen.append(str(error)))
        page.goto(site.url)
        yield page
        assert all(url.removeprefix("blob:").startswith(site.url) for url in seen), seen


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_an_officer_follows_a_charge_to_a_receipt_and_markup_stays_text(page, site, runs):
    site.http.post("/budget/accounts", json={"name": MARKUP, "unit": "vote", "epsilon": 1})
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("wrong or revoked")
    sign_in(page, site.token)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    assert page.title().startswith(MARKUP) and page.locator("img").count() == 0
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    assert "onerror" in download.value.path().read_text()

    page.get_by_role("link", name="Overview").click()
    card = page.locator(".account", has_text="help desk")
    expect(card).to_contain_text("ε = 2 of 4")
    line, cap = (card.locator(part).bounding_box() for part in ("path.area", "line.cap"))
    assert line["height"] == pytest.approx((line["y"] + line["height"] - cap["y"]) / 2, abs=2)
    card.get_by_role("link").click()
    # Charge, release, the release at a smaller ε, model.
    deepest = page.locator(".charge .tree .tree .tree li")
    expect(deepest).to_contain_text("Served as full")
    deepest.get_by_role("link").click()
    receipt = json.loads((runs / "full/receipt.json").read_text())
    for words in (receipt["protected"], *receipt["not_protected"], receipt["signature"]["public_key"]):
        expect(page.locator("article")).to_contain_text(words)
    page.emulate_media(media="print")
    expect(page.locator("header")).to_be_hidden()
    assert page.pdf().count(b"/Type /Page\n") == 1
    page.emulate_media(media="screen")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_one_prompt_goes_to_two_models_and_their_output_stays_text(page, site):
    sign_in(page, site.token)
    page.get_by_role("link", name="Compare models").click()
    page.locator(".side select").last.select_option("lora")
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("12")
    page.get_by_role("button", name="Send to both").click()
    for side, name in zip(page.locator(".side").all(), ("full", "lora"), strict=True):
        expect(side.locator("p[role=status]")).to_contain_text("tokens in", timeout=30_000)
        said = site.openai.chat.completions.create(
            model=name, messages=[{"role": "user", "content": "Hello"}], temperature=0, max_tokens=12
        )
        assert side.locator("output").text_content() == said.choices[0].message.content
    page.get_by_label("Most tokens").fill("999")
    page.get_by_role("button", name="Send to both").click()
    expect(page.locator("p[role=status]").first).to_contain_text("256 tokens in all")

    # A random model cannot be asked for markup, so this reply is scripted.
    event = {"choices": [{"delta": {"content": MARKUP}, "finish_reason": "stop"}]}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(event)}\n\n"))
    page.get_by_role("button", name="Send to both").click()
    expect(page.locator("output").first).to_have_text(MARKUP)
    assert page.locator("output *").count() == 0


def test_an_erasure_through_the_service_shows_what_still_holds_the_person(page, site, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVRAY_LEDGER", site.url)
    monkeypatch.setenv("PRIVRAY_TOKEN", site.token)
    privray.budget.create("weekly", unit="annotator-votes", epsilon=1)
    # The server's ledger knows the rows that other tests have released.
    rows = [row | {"who": f"person {n}", "prompt": f"erasure {n}"} for n, row in enumerate(numbered(3))]
    privray.release(rows[:2], epsilon=1, annotator_column="who", account="weekly", out=tmp_path / "first")
    privray.release(rows, extend=tmp_path / "first", out=tmp_path / "<b>second")
    found = privray.forget(tmp_path / "<b>second", annotator="person 2", out=tmp_path / "third")
    assert [one["out"] for one in found["held_by"]] == [str(tmp_path / "<b>second")]
    sign_in(page, site.token)
    page.get_by_role("link", name="weekly").click()
    expect(page.locator("li", has_text="Still holds them")).to_contain_text("<b>second")
    expect(page.locator(".tiles")).to_contain_text("ε = 1")
    assert "person 2" not in page.content()
