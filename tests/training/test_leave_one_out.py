"""One record moves DP-SGD's sum by at most the clip norm: through the real loop, from its reference pass on."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.models.sharding import whole
from privray.models.source import find_model
from privray.models.token_store import write_tokens
from privray.objectives import OBJECTIVES
from privray.training.loop import StageRun
from privray.training.plan import PrivateVotes, Stage, StepBudget, TrainingPlan
from tests import clipped, leave_one_out
from tests.leave_one_out import CASES, Case
from tests.workers import on_workers

QUICK = {1: [Case("bf16", False, True, True)], 2: [Case("fp32", True, True, True)]}


def grid(workers):
    return [
        pytest.param(case, id=str(case), marks=() if case in QUICK[workers] else pytest.mark.slow) for case in CASES
    ]


def first_steps_sum(case, folder, pairs, objective="dpo", spare_bytes=0):
    """A run on a data set of just `pairs`, with all of them sampled, no noise, and a divisor of 1."""
    tokens = folder / f"{dist.get_rank()}.arrow"
    is_thumbs = OBJECTIVES[objective].takes_thumbs
    # The vote follows from the text, so it stays with its example when another one goes.
    write_tokens(tokens, ((pair.only(0) if is_thumbs else pair, pair.size % 3 == 0) for pair in pairs))
    mechanism = DpSgdPlan(1, 1e-5, 0, 1, 1, leave_one_out.CLIP_NORM, 8, False)
    stage = Stage(objective, find_model(leave_one_out.MODEL), folder / "model", 1, 0, 1e-3, None)
    plan = TrainingPlan(
        data=PrivateVotes(folder, mechanism, StepBudget("", "", folder / "owner"), folder / "annotators"),
        train_rows=np.arange(len(pairs)),
        validation_rows=np.arange(0),
        stages=(stage,),
        train_tokens=(tokens,),
        validation_tokens=(),
        out=folder,
        progress_file=folder / "progress",
        batch_size=1,
        beta=0.1,
        max_length=64,
        seed=0,
        lora=16 if case.lora else None,
        packed=case.packed,
        precision=case.precision,
        row_tokens=1024,
        activation_checkpointing=case.checkpointing,
        checkpoint_every=None,
        spare_bytes=spare_bytes,
    )
    run = StageRun(plan, stage, torch.device("cpu"))
    if OBJECTIVES[objective].has_reference_point:
        # At its reference, a policy has a KL of zero whichever examples it is estimated from.
        with torch.no_grad():
            run.model.policy.causal_lm.get_output_embeddings().weight.mul_(0.8)
    run.method.set_gradient(1, *run._batch(run.method.batch(1)))
    return leave_one_out.flat(whole(weight.grad) for weight in run.model.trainable.values())


@pytest.mark.parametrize("case", grid(1))
@pytest.mark.parametrize("spare_bytes", [pytest.param(0, marks=pytest.mark.slow), 10**9])
def test_leaving_one_out_moves_the_sum_by_at_most_the_clip_norm(case, spare_bytes, tmp_path, process_group):
    leave_one_out.check(partial(first_steps_sum, case, tmp_path, spare_bytes=spare_bytes))


# Only those on thumbs have anything to take from other examples.
@pytest.mark.parametrize(
    "objective",
    [pytest.param(name, marks=() if row.takes_thumbs else pytest.mark.slow) for name, row in OBJECTIVES.items()],
)
def test_the_same_under_every_objective(objective, tmp_path, process_group):
    leave_one_out.check(partial(first_steps_sum, Case("fp32", False, True, False), tmp_path, objective=objective))


def on_each_worker(folder):
    case, spare_bytes = json.loads((folder / "case").read_text())
    leave_one_out.check(partial(first_steps_sum, Case(*case), folder, spare_bytes=spare_bytes))


@pytest.mark.parametrize("case", grid(2))
@pytest.mark.parametrize("spare_bytes", [pytest.param(0, marks=pytest.mark.slow), 10**9])
def test_the_same_on_two_workers(case, spare_bytes, tmp_path):
    (tmp_path / "case").write_text(json.dumps([case, spare_bytes]))
    on_workers(2, on_each_worker, tmp_path)


@pytest.mark.slow
def test_the_gpus_version_passes_on_a_cpu(process_group):
    leave_one_out.check(clipped.pretrained_sum(Case("bf16", True, False, False)))
