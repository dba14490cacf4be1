"""Rows that hold no answer or no rating are skipped and counted, and answers that hide in an export are found."""

import json

import pytest

import privray
from privray.data.pairs import MISSING_RESPONSE, NO_VOTE, NOT_TEXT
from privray.data.turns import as_text, response_chat
from tests.helpers import outcomes, spent, write_jsonl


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
