import re
import shutil
import subprocess
import sys
import threading
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from scripts import draw_epsilon, write_reference
from tests.helpers import ROOT
from tests.serving.in_process import chromium


def build(folder, more=""):
    shutil.copytree(ROOT / "docs", folder / "docs")
    shutil.copy(ROOT / "zensical.toml", folder)
    with (folder / "docs/index.md").open("a") as index:
        index.write(more)
    [words] = re.findall(r"\$\(BIN\)/(zensical .*)", (ROOT / "Makefile").read_text())
    return subprocess.run([sys.executable, "-m", *words.split()], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    built = build(folder := tmp_path_factory.mktemp("manual"))
    assert built.returncode == 0, built.stdout + built.stderr
    return folder / "site"


def test_the_site_builds_and_names_no_file_on_another_host(manual):
    pages = "".join(path.read_text(encoding="utf-8") for path in manual.rglob("*.html"))
    assert "<table>" in pages
    assert not re.findall(r'<(?:script|link|img|iframe)\b[^>]*(?:src|href)="(?:https?:)?//[^>]*|class="mermaid', pages)


@pytest.mark.slow
def test_search_works_without_another_host(manual):
    files = partial(SimpleHTTPRequestHandler, directory=manual)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, page, elsewhere = f"http://127.0.0.1:{server.server_port}/", browser.new_page(), []
        page.context.route(
            lambda address: not address.startswith(url),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        page.goto(f"{url}tutorials/votes-to-model/")
        page.get_by_role("button", name="Search").click()
        page.get_by_role("combobox").fill("randomize_vote")
        expect(page.locator("a[href*='reference/python/'][href*='randomize_vote']").first).to_be_visible(timeout=30_000)
        server.shutdown()
    assert not elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("link", ["[a](nowhere.md)", "[a](privacy.md#nowhere)", "![a](pictures/nowhere.png)"])
def test_a_broken_link_fails_the_build(link, tmp_path):
    built = build(tmp_path, f"\n{link}\n")
    said = re.sub(r"\x1b\[[\d;]*m", "", built.stdout + built.stderr)
    assert built.returncode and link in said


def test_the_navigation_lists_every_page_and_the_readmes_links_lead_somewhere():
    listed = re.findall(r"[\w/-]+\.md", str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]))
    assert sorted(listed) == sorted(str(path.relative_to(ROOT / "docs")) for path in (ROOT / "docs").rglob("*.md"))
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def test_the_reference_is_current():
    stale = [path.name for path, text in write_reference.pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


@pytest.mark.parametrize("picture", draw_epsilon.PICTURES)
def test_the_picture_shows_todays_figures(picture):
    assert draw_epsilon.stamp(picture) in picture.read_text(encoding="utf-8"), "run scripts/draw_epsilon.py"
