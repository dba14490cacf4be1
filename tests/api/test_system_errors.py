import errno
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import privray
from privray.cli.main import main
from privray.workflows.system_errors import explained
from tests.helpers import SAMPLE, command


@pytest.fixture
def on_a_small_disk(tmp_path):
    """Runs a script with a 16 KiB disk at tmp_path/disk, which no other process sees."""
    (disk := tmp_path / "disk").mkdir()

    def run(script):
        script = f"mount -t tmpfs -o size=16k none {disk} && {script}"
        words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        return subprocess.run(words, capture_output=True, text=True)

    if not shutil.which("unshare") or run("true").returncode:
        pytest.skip("this user cannot mount a disk")
    return run


def test_a_release_onto_a_full_disk_says_so_and_then_goes_on_at_no_new_cost(on_a_small_disk, tmp_path):
    release = shlex.join(command("release", SAMPLE, "--epsilon", 1, "--out", tmp_path / "disk/out", "--json"))
    done = on_a_small_disk(f"{release}; mount -o remount,size=9m {tmp_path}/disk && {release}")
    failed, repeated = map(json.loads, done.stdout.splitlines())
    assert failed["exit_code"] == 1 and "Traceback" not in done.stderr
    assert all(words in failed["error"] for words in ("is full", f"{tmp_path}/disk", "at no new cost"))
    assert repeated["pairs"] == 400
    assert [account["spent_epsilon"] for account in privray.budget.list()["accounts"]] == [1]


def test_safetensors_own_error_becomes_an_oserror(on_a_small_disk, tmp_path):
    program = f"""
import numpy, safetensors.numpy
from privray.workflows.system_errors import explained
try:
    with explained("{tmp_path}/disk/run", needs_resume=True):
        safetensors.numpy.save_file({{"w": numpy.ones(10**5)}}, "{tmp_path}/disk/model.safetensors")
except OSError as error:
    print(error.errno, error)
"""
    said = on_a_small_disk(shlex.join([sys.executable, "-c", program])).stdout
    assert said.startswith(f"{errno.ENOSPC} the disk is full") and "with --resume" in said
    assert said.index(f"--out {tmp_path}/disk/run") < said.index("PRIVRAY_HOME")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_found_behind_another_error(tmp_path):
    (file := tmp_path / "part").symlink_to("/dev/full")
    with pytest.raises(OSError, match="the disk is full") as raised, explained(None, needs_resume=False):
        try:
            pa.OSFile(str(file), "w").write(b"x")
        except OSError:
            raise RuntimeError("a worker failed") from None
    assert raised.value.errno == errno.ENOSPC and isinstance(raised.value, privray.PrivRayError)


def test_a_quota_is_told_from_a_disk_and_its_file_is_named():
    with pytest.raises(OSError, match="your quota on the disk that holds /data/x is full") as raised:  # noqa: SIM117
        with explained(None, needs_resume=False):
            raise OSError(errno.EDQUOT, "Over the limit", "/data/x")
    assert raised.value.errno == errno.EDQUOT


def test_another_oserror_keeps_its_type_and_is_one_line_with_a_way_on(home, capsys):
    home.write_text("a file where a folder should be")
    with pytest.raises(NotADirectoryError):
        privray.inspect([{"prompt": "p", "chosen": "a", "rejected": "b"}])
    assert main(["release", str(SAMPLE), "--epsilon", "1", "--out", f"{home}-out"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"{home}/owner: Not a directory; " in line and "repeat the command" in line


def test_a_clusters_full_disk_is_not_blamed_on_the_submitters():
    message = "the disk is full (free now: 0.0 MiB at --out /shared/run); free some space and repeat the command"
    with pytest.raises(OSError) as raised, explained("here", needs_resume=False):
        raise privray.PrivRayError(message)
    assert str(raised.value) == message
