"""An error in Python names keywords."""

import pytest

import privray
from privray.api.keywords import in_keywords
from tests.helpers import numbered


@pytest.mark.parametrize(
    ("said", "reworded"),
    [
        ("add --no-budget", "add no_budget=True"),
        ("--epsilon is required; --method dpo trains", "epsilon is required; method='dpo' trains"),
        ("--max-length 32 is past the limit; add --resume.", "max_length=32 is past the limit; add resume=True."),
        ("give --columns prompt=query, or --no-denoise", "give columns='prompt=query', or denoise=False"),
        ("--out /a/models--b holds a run", "out='/a/models--b' holds a run"),
        ("run `privray verify --ledger x` with --from", "run `privray verify --ledger x` with from_"),
        ("--unknown is no flag", "--unknown is no flag"),
    ],
)
def test_flags_become_keywords(said, reworded):
    assert in_keywords(said) == reworded


def test_a_question_offers_calls_that_run(tmp_path):
    (file := tmp_path / "a b.csv").write_text("prompt,chosen,rejected\n" + "q,a,b\n" * 20)
    with pytest.raises(privray.InputError) as raised:
        privray.release(file, epsilon=1, out=tmp_path / "out")
    assert "--" not in str(raised.value)
    call = next(line for line in str(raised.value).splitlines() if "repeats='separate'" in line)
    assert eval(call.strip())["pairs"] == 20
    with pytest.raises(privray.InputError, match=r"^epsilon should be"):
        privray.release(numbered(2), epsilon=-1, out=tmp_path / "other")
