"""Run a page's commands and Python blocks as a reader would, and put their output and screenshots into the page.

    python scripts/follow_page.py README.md docs/tutorials/*.md

A `text` block right after a `sh` or `python` block shows what that printed. Hidden comments say more:

    <!-- exit: 3 -->                                   before a block that must fail with this code
    <!-- from: Shape; until: Skipped -->               before a `text` block, to show only those lines
    <!-- screenshot: run/report.html; height: 700 -->  before a picture of a file or a URL
"""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
_NOTES = r"(?:<!-- (?P<{}>[^\n]*) -->\n+)?"
_STEP = re.compile(
    _NOTES.format("notes") + r"```(?P<language>sh|python)\n(?P<code>.*?)^```\n"
    r"(?:\n" + _NOTES.format("cut") + r"```text\n(?P<shown>.*?)^```\n)?"
    r"|<!-- (?P<view>screenshot: [^\n]*) -->\n+!\[[^\]]*\]\((?P<picture>[^)]*)\)",
    re.DOTALL | re.MULTILINE,
)
# It would run the test that runs this script. CI runs it.
NOT_RUN = "make test"
_PORT = "8000"
_WITHOUT_FOLDER = "folder => { document.body.innerHTML = document.body.innerHTML.replaceAll(folder, '') }"


def _settings(notes: str | None) -> dict[str, str]:
    return dict(note.split(": ", 1) for note in notes.split("; ")) if notes else {}


def steps(page: Path) -> Iterator[re.Match[str]]:
    return _STEP.finditer(page.read_text(encoding="utf-8"))


class Reader:
    """Someone at a terminal in `folder`, whose variables and working folder last from block to block."""

    def __init__(self, folder: Path, binaries: Path, servers: ExitStack) -> None:
        self.folder, self.servers = folder, servers
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = str(listener.getsockname()[1])
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PRIVRAY_")} | {
            "PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}",
            "PWD": str(folder),
            "PRIVRAY_HOME": str(folder / "unset-home"),
            "PYTHONUNBUFFERED": "1",
            # The environment is there already, and make must not rebuild it under a running test.
            "MAKEFLAGS": "INSTALLED= RUNTIME= --no-print-directory",
        }

    def run(self, language: str, code: str, exit_code: int) -> str:
        code, state, log = code.replace(_PORT, self.port), self.folder / "variables", self.folder / "log"
        script = re.sub(rf"^{NOT_RUN}\b.*$", "", code, flags=re.MULTILINE) + f"env -0 > {state}"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["python", "-c", code] if language == "python" else ["bash", "-e", "-c", script],
                cwd=self.variables["PWD"],
                env=self.variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.servers.callback(_interrupt, process)
        is_server, deadline = code.startswith("privray serve"), time.monotonic() + 1800
        while process.poll() is None and not (is_server and "Serving at" in log.read_text()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{code}\n{log.read_text()}")
            time.sleep(1)
        printed = log.read_bytes().decode()
        # A server goes on writing to its own.
        log.unlink()
        if process.returncode != (None if is_server else exit_code):
            raise RuntimeError(f"this exited with {process.returncode}:\n{code}\n{printed}")
        if state.exists():
            self.variables = dict(entry.split("=", 1) for entry in state.read_text().split("\0") if entry)
        return self._as_seen(printed)

    def _as_seen(self, printed: str) -> str:
        """With each progress bar as it ends, and without this run's port, folder or admin token."""
        lines = (line.rpartition("\r")[2].rstrip() for line in printed.split("\n"))
        text = "".join(f"{line}\n" for line in lines if line)
        text = text.replace(f":{self.port}", f":{_PORT}").replace(f"{self.variables['PWD']}/", "")
        return re.sub(r"(?<=cannot be shown again:\n).*", "…", text)

    def screenshot(self, view: dict[str, str]) -> bytes:
        here, place = Path(self.variables["PWD"]), view["screenshot"].replace(_PORT, self.port)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 900, "height": int(view["height"])})
            if place.startswith("http"):
                page.goto(place)
                page.get_by_label("Token").fill(json.loads((here / "token.json").read_text())["token"])
                page.get_by_role("button", name="Sign in").click()
                page.locator("#sign-in").wait_for(state="detached")
            else:
                page.goto((here / place).as_uri())
            page.evaluate(_WITHOUT_FOLDER, f"{here}/")
            # The pages are flat colours, so a palette makes the file a third of the size.
            picture, packed = Image.open(io.BytesIO(page.screenshot())).convert("RGB"), io.BytesIO()
        picture.quantize(128, Image.Quantize.FASTOCTREE).save(packed, "PNG", optimize=True)
        return packed.getvalue()


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        process.wait(120)


def _excerpt(printed: str, cut: dict[str, str]) -> str:
    lines = printed.splitlines(keepends=True)

    def place(key: str, start: int, otherwise: int) -> int:
        if key not in cut:
            return otherwise
        found = (n for n in range(start, len(lines)) if lines[n].startswith(cut[key]))
        if (number := next(found, None)) is None:
            raise RuntimeError(f"no line starts with {cut[key]!r} in:\n{printed}")
        return number

    first = place("from", 0, 0)
    last = place("until", first, len(lines))
    return "…\n" * (first > 0) + "".join(lines[first:last]) + "…\n" * (last < len(lines))


@dataclass(frozen=True)
class Visit:
    """What each block printed, by its code, and each screenshot, by its path in the page."""

    page: Path
    printed: dict[str, str]
    pictures: dict[str, bytes]

    def excerpt(self, step: re.Match[str]) -> str:
        return _excerpt(self.printed[step["code"]], _settings(step["cut"]))

    def write(self) -> None:
        for path, content in self.pictures.items():
            (self.page.parent / path).write_bytes(content)
        text = self.page.read_text(encoding="utf-8")
        for step in reversed([step for step in steps(self.page) if step["shown"] is not None]):
            text = text[: step.start("shown")] + self.excerpt(step) + text[step.end("shown") :]
        self.page.write_text(text, encoding="utf-8")


def follow(page: Path, folder: Path, binaries: Path = Path(sys.executable).parent) -> Visit:
    """A tutorial starts in an empty folder, and the README in what looks like a clone."""
    if page.name == "README.md":
        for name in ("Makefile", "examples", "jobs"):
            (folder / name).symlink_to(ROOT / name)
        (folder / ".venv").symlink_to(binaries.parent)
    visit = Visit(page, {}, {})
    with ExitStack() as servers:
        reader = Reader(folder, binaries, servers)
        for step in steps(page):
            if step["picture"]:
                visit.pictures[step["picture"]] = reader.screenshot(_settings(step["view"]))
            else:
                exit_code = int(_settings(step["notes"]).get("exit", 0))
                visit.printed[step["code"]] = reader.run(step["language"], step["code"], exit_code)
                print(step["code"], visit.printed[step["code"]], sep="", flush=True)
    return visit


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            follow(Path(name), Path(temporary).resolve()).write()
