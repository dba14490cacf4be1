"""Answers to show beside the figures: on held-out prompts for the owner, and on public ones for anyone."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.publishing import private_questions
from privray.data.identity import question_keys
from privray.data.pairs import Comparison
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import answer_with
from privray.runtime.errors import InputError
from privray.runtime.locations import make_folder
from privray.workflows.evaluate.runs import Run
from privray.workflows.measuring.judging import sampling_of
from privray.workflows.measuring.options import EvaluateOptions
from privray.workflows.public_prompts import read_public, require_public

_TOKENS, _SHARED_PROMPTS = 64, 12


def policies_of(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.folder and not run.rewards]


def public_prompts(runs: list[Run], options: EvaluateOptions, whole: Sample, folder: Path) -> list[Comparison]:
    """Read `--prompts`. They may be neither held-out prompts nor those that a run keeps secret."""
    if not options.prompts:
        return []
    if not policies_of(runs):
        raise InputError("--prompts needs a RUN that is the folder of a model that writes answers")
    make_folder(folder)
    prompts = read_public(options.prompts, _SHARED_PROMPTS, folder)
    secret = [private_questions(entry.charge_id) for run in runs for entry in run.receipt.lineage()]
    held_out = question_keys(said for text in whole for role, said in text.prompt if role == "user")["key"]
    require_public(prompts, np.unique(np.concatenate([held_out, *secret])), is_allowed=options.allow_shared_prompts)
    return [Comparison(prompt, "", "", False) for prompt in prompts.stretch(0, len(prompts))]


def example_answers(runs: list[Run], options: EvaluateOptions, asked: list[Comparison], folder: Path) -> list[Any]:
    if not ((policies := policies_of(runs)) and asked):
        return []
    writers = {run.base_label: run.subject.base_as_prompted for run in policies}
    writers |= {run.label: run.subject.policy for run in policies}
    room, file = min(_TOKENS, *(run.subject.max_length // 2 for run in policies)), folder / "samples.json"
    sampling, written = sampling_of(options)._replace(max_new_tokens=options.max_new_tokens or room), {}
    for label, source in writers.items():
        answer_with(source, None, asked, sampling, file)
        written[label] = json.loads(file.read_bytes())
    return [
        {"prompt": text.prompt[-1][1], "answers": {label: own[number] for label, own in written.items()}}
        for number, text in enumerate(asked)
    ]
