"""Every public set of votes, as the data and the options that read it."""

import gzip
import itertools
import json
from collections import defaultdict

import privray
from tests import attackers
from tests.helpers import outcomes, real_data, released, write_jsonl


def _file(pattern, **options):
    return lambda: (real_data(f"preferences/{pattern}")[0], options)


def _rows(pattern):
    return json.loads(gzip.decompress(real_data(f"preferences/{pattern}")[0].read_bytes()))


def _side_by_side(prompt, a, b, vote, **more):
    return {"prompt": prompt, "response_a": str(a), "response_b": str(b), "winner": ["tie", "a", "b"][vote], **more}


def _pandalm():
    return [
        _side_by_side(f"{row['instruction']}\n\n{row['input']}", row["response1"], row["response2"], row[who], who=who)
        for row in _rows("pandalm_*")
        for who in ("annotator1", "annotator2", "annotator3")
    ], {}


def _qa_feedback():
    return [
        _side_by_side(row["question"], row[f"prediction {a}"], row[f"prediction {b}"], vote)
        for row in _rows("qa_*")
        for (a, b), vote in zip(itertools.combinations("1234", 2), row["preference"], strict=True)
    ], {}


SETS = {
    "HH base": _file("hh_helpful_base*"),
    "HH online": _file("hh_helpful_online*"),
    "HH rejection-sampled": _file("hh_helpful_rejection*"),
    "MT-bench": _file("mt_bench*"),
    "OpenAssistant": _file("oasst*"),
    "Auto-J": _file("autoj*", columns="a=response_1,b=response_2,vote=label", vote_values="a=0,b=1,tie=2"),
    "CEBaB": _file("cebab*"),
    "Humour": _file("humour*"),
    "PandaLM": _pandalm,
    "QA-Feedback": _qa_feedback,
    "TL;DR 13": _file("tldr*13*"),
    "TL;DR 18": _file("tldr*18*"),
    "UKP": _file("ukp*"),
    "UltraFeedback": _file("ultrafeedback*"),
    "WebGPT": _file("webgpt*", columns="a=text.0,b=text.1,score_a=score.0,score_b=score.1"),
}


def release_of(name, folder, **more):
    """Give a set's rows as released at ε = 0.01, and the true winners of each pair."""
    data, options = SETS[name]()
    data = write_jsonl(folder / "votes.jsonl", data) if isinstance(data, list) else data
    # Where the default stops to ask, the attacker gets the answer that keeps the most rows.
    privray.release(data, epsilon=0.01, protect="row", repeats="separate", out=folder / "a", **options, **more)

    winners = defaultdict(list)
    for outcome in outcomes(data, **options):
        if not isinstance(outcome, str) and outcome[1] != "tie":
            prompt, won, lost = outcome
            winners[attackers.key_of("\n".join(said for _, said in prompt), won, lost)].append(attackers.plain(won))
    return released(folder / "a"), winners
