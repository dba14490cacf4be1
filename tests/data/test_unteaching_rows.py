"""Rows that hold no answer or no rating are skipped and counted, and answers that hide in an export are found."""

import json

import pytest

import privray
from privray.data.pairs import MISSING_RESPONSE, NO_VOTE, NOT_TEXT
from privray.data.turns import as_text, response_chat
from tests.helpers import chat, outcomes, released, spent, write_jsonl


def rated(answer, rating=1):
    tree = {"q": {"role": "user", "content": "Is the kiln on?"}, "a": {"role": "assistant", "parentId": "q", **answer}}
    snapshot = {"chat": {"chat": {"history": {"messages": tree}}}}
    return {"data": {"rating": rating}, "meta": {"message_id": "a"}, "snapshot": snapshot}


def says(text, kind="message"):
    return {"type": kind, "content": [{"type": "output_text", "text": text}]}


def test_open_webui_steps_give_the_text_the_reasoning_and_the_calls(tmp_path):
    call = {"type": "function_call", "call_id": "7", "name": "kiln", "arguments": json.dumps({"room": 3})}
    result = {"type": "function_call_output", "call_id": "7", "output": [{"type": "input_text", "text": "hot"}]}
    rows = [
        rated({"content": "", "output": [says("It is off.")]}),
        rated({"content": "", "output": [says("I should look.", "reasoning"), call, result, says("It is on.")]}),
        rated({"content": "", "output": [{"type": "image_generation_call"}, says("Here.")]}),
        rated({"content": '<details type="tool_calls" result="a secret"></details>\\nIt is on.'}),
    ]
    plain, episode, *skipped = outcomes(write_jsonl(tmp_path / "a.jsonl", rows))
    assert plain[1] == "It is off." and skipped == [NOT_TEXT.reason] * 2
    assert as_text(episode[1]).splitlines() == ["I should look.", 'kiln({"room": 3})', "hot", "It is on."]
    assert [said["role"] for said in response_chat(episode[1])] == ["assistant", "tool", "assistant"]


def test_empty_responses_are_never_charged_for(tmp_path):
    with pytest.raises(privray.InputError, match="response is missing"):
        privray.release([rated({"content": " "}, rating) for rating in (1, -1)], epsilon=1, out=tmp_path / "out")
    assert not spent()


def test_an_export_with_no_text_says_so():
    with pytest.raises(privray.InputError, match="ratings but no text"):
        privray.inspect([{"type": "rating", "user_id": "u", "data": {"rating": 1}, "meta": {"message_id": "a"}}])


@pytest.mark.parametrize("mark", ["--", "—", "#N/A", " n/a ", "NULL", "?", "Not rated"])
@pytest.mark.parametrize(("good", "options"), [("5", {"good_from": 4}), ("good", {})])
def test_one_unrated_row_is_skipped_however_it_is_marked(mark, good, options, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"prompt,completion,rating\nHi,Yo,{good}\nWhy,So,{mark}\nSum,,{good}\n")
    assert outcomes(file, **options)[1:] == [NO_VOTE.reason, MISSING_RESPONSE.reason]


def test_a_question_about_an_attachment_is_skipped(tmp_path):
    rows = [
        {"prompt": "What is it?", "response": "A pot.", "rating": "good", "attachments": a} for a in ([{"x": 1}], [])
    ]
    first, second = outcomes(write_jsonl(tmp_path / "a.jsonl", rows))
    assert first == NOT_TEXT.reason and second[1] == "A pot."


def test_spaces_after_the_commas_are_no_part_of_a_quoted_cell(tmp_path):
    (file := tmp_path / "a.csv").write_text('prompt, chosen, rejected\n"Is it dry?", "Yes, since noon.", "No."\n')
    assert outcomes(file)[0][1:] == ("Yes, since noon.", "No.")


def test_a_file_whose_responses_are_mostly_empty_is_refused():
    with pytest.raises(privray.InputError, match="in most rows a response is missing"):
        privray.inspect([{"prompt": f"q{n}", "completion": "" if n else "a", "label": True} for n in range(3)])


def calling(arguments):
    return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def test_a_null_that_the_model_wrote_is_kept_and_arrows_padding_is_not(tmp_path):
    rows = [
        {"prompt": "p", "chosen": calling('{"a": 1, "b": null}'), "rejected": calling('{"a": 1}')},
        {"prompt": "p", "chosen": calling({"a": 1, "b": None}), "rejected": calling({"a": None, "b": 2})},
    ]
    found = [[as_text(said) for said in own[1:]] for own in outcomes(write_jsonl(tmp_path / "a.jsonl", rows))]
    assert found == [['f({"a": 1, "b": null})', 'f({"a": 1})'], ['f({"a": 1})', 'f({"b": 2})']]


def test_a_vote_that_was_released_without_its_nulls_is_not_tossed_again(tmp_path):
    def rows(**more):
        sides = ([calling(json.dumps(own | {"n": n})) for own in (more | {"z": 1}, {"m": 2})] for n in range(40))
        return [{"prompt": f"q{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(sides)]

    def votes(folder):
        return {row["prompt"][0]["content"]: '"z"' in str(row["chosen"]) for row in released(folder)}

    first = privray.release(rows(), epsilon=0.01, out=tmp_path / "first")
    again = privray.release(rows(a=None), epsilon=0.01, out=tmp_path / "again")
    assert votes(first["out"]) == votes(again["out"]) and len(votes(again["out"])) == 40 and spent() == 0.01


def test_a_turn_that_is_marked_to_carry_no_loss_is_said_to_be_scored():
    turns = chat("q", "wrong", "again", "right")
    turns[1]["loss_weight"] = 0.0
    assert any("is scored" in said for said in privray.inspect([{"messages": turns}])["warnings"])
