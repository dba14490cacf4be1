"""Installed outside the checkout, the command runs. The environment borrows this one's dependencies."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers import HELD_OUT, ROOT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_command_aligns_a_model(origin, tiny_model, tmp_path):
    def run(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    source = f"git+file://{ROOT}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        source = next((tmp_path / "dist").glob("*.whl"))
    venv.create(tmp_path / "env", with_pip=True)
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    binaries = tmp_path / "env/bin"
    run(binaries / "pip", "install", "--no-deps", source)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(binaries / "python", "-c", "import privray; print(privray.__file__)").startswith(str(packages))
    data = shutil.copy(HELD_OUT, tmp_path)
    run(binaries / "privray", "align", data, "--model", tiny_model, "--epsilon", "1", "--out", "run")
    assert json.loads(run(binaries / "privray", "verify", "run", "--json"))["ok"]
