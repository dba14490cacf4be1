"""One vote in each shape: a function from the winner's side (0 or 1) to a row."""

from tests.helpers import chat

SAID = ("Four", "Five")
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(total, name="call_1"):
    return reply(None, tool_calls=[{"id": name, "function": {"name": "add", "arguments": f'{{"to": "{total}"}}'}}])


def ranked(won, make=lambda said: said):
    return {"chosen": make(SAID[won]), "rejected": make(SAID[1 - won])}


def agent(said):
    return [call(said), {"role": "tool", "tool_call_id": "call_1", "content": "4"}, reply(said, reasoning="Hm")]


def task(*votes, number=0):
    """`votes` are (person, side)."""
    annotations = [
        {"completed_by": person, "result": [{"type": "pairwise", "value": {"selected": ("left", "right")[side]}}]}
        for person, side in votes
    ]
    data = {"prompt": f"{number}+2?", "answer1": "Four", "answer2": "Five"}
    return {"id": number, "data": data, "annotations": annotations}


def feedback(rating):
    thought = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> 2 &amp; 2\n</details>\n'
    tree = {
        "q": {"role": "user", "content": "2+2?", "parentId": None},
        "a": {"role": "assistant", "content": thought + "Four", "parentId": "q", "annotation": {"rating": rating}},
        "z": {"role": "user", "content": "Thanks" if rating > 0 else "No", "parentId": "a"},
    }
    snapshot = {"chat": {"chat": {"history": {"messages": tree}}}}
    return {"id": "f", "user_id": "u", "data": {"rating": rating}, "meta": {"message_id": "a"}, "snapshot": snapshot}


FIELDS = {"instruction": "2+2?", "response1": "Four", "response2": "Five"}
LAYOUTS = {
    "trl": lambda won: {"prompt": "2+2?"} | ranked(won),
    "trl/tools": lambda won: {"prompt": chat("2+2?"), "tools": [TOOL]} | ranked(won, agent),
    "trl/marked": lambda won: {
        "prompt": chat("2+2?"),
        "chosen": [reply(SAID[won], rating=5, name="best")],
        "rejected": [reply(SAID[1 - won], rating=1)],
    },
    "trl/winner-in-prompt": lambda won: {"prompt": chat("2+2?", SAID[won])} | ranked(won, lambda s: chat("2+2?", s)),
    "orca": lambda won: {"question": "2+2?", "history": [["Hi", "Hello"], ["2+2?", SAID[won]]]} | ranked(won),
    "sharegpt": lambda won: {"conversations": [{"from": "human", "value": "2+2?"}]} | ranked(won),
    "alpaca-rated": lambda won: {"instruction": "Add.", "input": "2+2?", "output": "Four", "kto_tag": not won},
    "two-conversations": lambda won: {
        "chosen_messages": chat("2+2?", SAID[won]),
        "rejected_messages": chat("2+2?", SAID[1 - won]),
    },
    "alpaca": lambda won: {"instruction": "2+2?"} | ranked(won),
    "messages": lambda won: {"messages": chat("2+2?", SAID[won])} | ranked(won),
    "messages/whole": lambda won: {"messages": chat("2+2?", SAID[won])} | ranked(won, lambda s: chat("2+2?", s)),
    "trl-implicit-prompt": lambda won: ranked(won, lambda said: chat("2+2?", said, "Sure?", "Yes")),
    "hh": lambda won: ranked(won, "\n\nHuman: 2+2?\n\nAssistant: {}\n\nHuman: Sure?\n\nAssistant: Yes".format),
    "side-by-side": lambda won: {"prompt": "2+2?", "response_a": "Four", "response_b": "Five", "winner": "ab"[won]},
    "arena": lambda won: {
        "conversation_a": chat("2+2?", "Four", "Sure?", "Yes"),
        "conversation_b": chat("2+2?", "Five", "Sure?", "No"),
        "winner": "ab"[won],
    },
    "ms-swift": lambda won: {
        "messages": [*chat("2+2?"), reply(SAID[won], reasoning_content="Hm")],
        "rejected_response": SAID[1 - won],
    },
    "ms-swift/messages": lambda won: {
        "messages": chat("2+2?") + agent(SAID[won]),
        "rejected_messages": chat("2+2?") + agent(SAID[1 - won]),
    },
    "ms-swift-query": lambda won: {"query": "2+2?", "response": SAID[won], "rejected_response": SAID[1 - won]},
    "tldr": lambda won: {"info": {"post": "2+2?"}, "summaries": [{"text": said} for said in SAID], "choice": won},
    "openai": lambda won: {
        "input": {"messages": chat("2+2?"), "tools": [TOOL]},
        "preferred_output": [call(SAID[won], "call_good")],
        "non_preferred_output": [call(SAID[1 - won], "call_bad")],
    },
    "ultrafeedback": lambda won: {
        "instruction": "2+2?",
        "completions": [{"response": said, "score": int(n == won)} for n, said in enumerate(SAID)],
    },
    "alpaca-ranked": lambda won: {"instruction": "2+2?", "output": [SAID[won], SAID[1 - won]]},
    "oasst": lambda won: {
        "message_tree_id": "t",
        "prompt": chat("2+2?")[0] | {"replies": [reply(said, rank=int(n != won)) for n, said in enumerate(SAID)]},
    },
    "thumbs": lambda won: {"prompt": "2+2?", "completion": "Four", "label": not won},
    "rated-conversations": lambda won: {"messages": chat("2+2?") + agent("Four"), "label": ("up", "down")[won]},
    "label-studio": lambda won: task((1, won)),
    "label-studio-min": lambda won: (
        FIELDS | {"annotator": 1, "annotation_id": 1, "which": [{"selected": ("left", "right")[won]}]}
    ),
    "argilla": lambda won: {
        "fields": FIELDS,
        "responses": {"preference": [{"value": f"response{won + 1}", "user_id": "u"}], "comment": []},
    },
    "argilla/flat": lambda won: (
        FIELDS
        | {
            "rank.responses": [[f"response{won + 1}", f"response{2 - won}"], ["response2", "response1"]],
            "rank.responses.users": ["u", "v"],
            "rank.responses.status": ["submitted", "draft"],
        }
    ),
    "open-webui": lambda won: feedback((1, -1)[won]),
}
