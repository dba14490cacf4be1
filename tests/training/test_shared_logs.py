import re

import pytest

import privray
from privray.runtime.console import JOB_REQUEST
from privray.training.launch import train_here
from tests.helpers import numbered, write_jsonl

COUNTS = [
    "Training on 37 pairs",
    "of 37 rows were cut",
    "37 pairs spell out",
    r"reference:.*/37",
    r"Training:.*(it/s|s/it)",
]


@pytest.mark.parametrize(
    ("method", "is_job", "shown"), [("dp-sgd", False, True), ("dp-sgd", True, False), ("duchi", True, True)]
)
def test_the_counts_and_the_pace_of_secret_text_stay_out_of_a_jobs_log(
    method, is_job, shown, tiny_model, tmp_path, without_ray, monkeypatch, capfd
):
    monkeypatch.setattr("privray.workflows.align.workflow.launch", lambda plan, *_: train_here(plan))
    if is_job:
        monkeypatch.setenv(JOB_REQUEST, "{}")
    rows = [row | {"prompt": "<|im_start|> word " * 30 + row["prompt"]} for row in numbered(37)]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    options = {"epsilon": 1, "max_steps": 1, "batch_size": 37, "max_length": 64}
    privray.align(data, model=tiny_model, method=method, out=tmp_path / "run", **options)
    log = "".join(capfd.readouterr())
    assert [bool(re.search(count, log)) for count in COUNTS] == [shown] * len(COUNTS)
