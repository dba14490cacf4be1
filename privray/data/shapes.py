"""The layouts of data that need no flags, each a function from a row to comparisons."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from privray.data.cells import Row, field, is_blank, items, label, number, structured, text
from privray.data.conversations import (
    CONTEXT,
    diverging,
    from_completion,
    from_conversation,
    from_values,
    in_context,
    is_transcript,
    with_system,
)
from privray.data.messages import from_printed_list, messages
from privray.data.pairs import MISSING_RESPONSE, Conversation, Outcome, Reading, RowError, Vote, VoteValues, compare
from privray.data.rankings import from_ranking, from_tree
from privray.data.votes import read_one_hot, read_thumb, read_vote

_ONE_HOT = ("winner_model_a", "winner_model_b", "winner_a", "winner_b", "winner_tie")
_WINNER = ("winner", *_ONE_HOT)
_PROMPT = ("prompt", "question", "instruction")
_COMPLETION = ("completion", "response", "answer")
_ASKED = (*_PROMPT, "messages", "query")
_CONVERSATION = ("messages", "conversations", "conversation")
_LABEL = ("label", "rating", "thumb", "thumbs", "stars", "kto_tag")


@dataclass(frozen=True)
class Shape:
    """`needs` has one entry for each required column: the names that it may go by.

    A conversation with no vote is held as a thumb that is up, so such a shape `is_thumbs` too.
    """

    name: str
    needs: tuple[tuple[str, ...], ...]
    read: Callable[[Row, Reading], Iterable[Outcome]]
    optional: tuple[str, ...] = ()
    is_thumbs: bool = False
    has_votes: bool = True
    vote_columns: tuple[str, ...] = ("label", "winner", "choice", "kto_tag")

    @property
    def feedback(self) -> str:
        return "conversations" if not self.has_votes else "thumbs" if self.is_thumbs else "pairs"

    def missing_votes(self, columns: Collection[str]) -> list[str]:
        """Name the vote columns that a row lacks, if it lacks nothing else. Such a row was not rated."""
        missing = self.missing(columns)
        return missing if set(missing) <= set(self.vote_columns) else []

    def missing(self, columns: Collection[str]) -> list[str]:
        return [names[0] for names in self.needs if not any(name in columns for name in names)]

    def unused(self, columns: Collection[str]) -> list[str]:
        """Name the columns that are not read. Of several names for one thing, only the first is."""
        used = {next((name for name in names if name in columns), "") for names in self.needs} | set(self.optional)
        used.update(_ONE_HOT if _WINNER in self.needs else ())
        return [column for column in columns if column not in used]


def _given(prompt: Any) -> Any:
    """A null in a prompt column is an empty prompt, not a request to find one in the responses."""
    return "" if prompt is None else prompt


def _trl(row: Row, reading: Reading) -> Iterable[Outcome]:
    prompt = _given(row["prompt"]) if "prompt" in row else None
    return [from_values(prompt, row["chosen"], row["rejected"], Vote.FIRST, row, reading)]


def _orca(row: Row, reading: Reading) -> Iterable[Outcome]:
    return [from_values(_given(row["question"]), row["chosen"], row["rejected"], Vote.FIRST, row, reading)]


def _sharegpt(row: Row, reading: Reading) -> Iterable[Outcome]:
    history = items(row["conversations"], "conversations")
    return [from_values(history, row["chosen"], row["rejected"], Vote.FIRST, row, reading)]


def _messages(row: Row, reading: Reading) -> Iterable[Outcome]:
    """Beside whole conversations, `messages` is a copy of the winner, and is not read."""
    sides = [from_printed_list(row[side]) for side in ("chosen", "rejected")]
    are_whole = all(is_transcript(side) or _has_a_question(side) for side in sides)
    prompt = None if are_whole or not reading.is_current() else _given(from_printed_list(row["messages"]))
    return [from_values(prompt, row["chosen"], row["rejected"], Vote.FIRST, row, reading)]


def _has_a_question(side: Any) -> bool:
    return isinstance(side, list) and len(side) > 1 and messages(side[:1], "response")[0][0] != "assistant"


def _swift(row: Row, reading: Reading) -> Iterable[Outcome]:
    """ms-swift's `messages` end with the winner."""
    turns = items(row["messages"], "messages")
    if (row.get("rejected_response") in (None, "")) and row.get("rejected_messages") and reading.is_current():
        others = items(row["rejected_messages"], "rejected_messages")
        return [from_values(None, turns, others, Vote.FIRST, row, reading)]
    return [from_values(turns[:-1], turns[-1:], row.get("rejected_response"), Vote.FIRST, row, reading)]


def _swift_query(row: Row, reading: Reading) -> Iterable[Outcome]:
    return [from_values(_given(row["query"]), row["response"], row["rejected_response"], Vote.FIRST, row, reading)]


def _any_of(row: Row, names: tuple[str, ...]) -> str:
    for name in names:
        if name in row:
            return name
    raise RowError(f"there is no column {names[0]!r}")


def _thumbs(row: Row, reading: Reading) -> Iterable[Outcome]:
    rated, asked = _any_of(row, _LABEL), _any_of(row, (*_PROMPT, "messages"))
    vote, prompt = read_thumb(row[rated], rated, reading), _given(row[asked])
    return [from_completion(prompt, row[_any_of(row, _COMPLETION)], vote, row, reading)]


def _rated_conversation(row: Row, reading: Reading) -> Iterable[Outcome]:
    rated, said = _any_of(row, _LABEL), _any_of(row, ("messages", "conversations"))
    vote = read_thumb(row[rated], rated, reading)
    return [from_completion(None, items(row[said], said), vote, row, reading)]


def _conversation(row: Row, reading: Reading) -> Iterable[Outcome]:
    said = _any_of(row, _CONVERSATION)
    return [from_conversation(messages(items(row[said], said), said, reading), row, reading)]


def _prompt_and_completion(row: Row, reading: Reading) -> Iterable[Outcome]:
    prompt = _given(row[_any_of(row, _ASKED)])
    return [from_completion(prompt, row[_any_of(row, _COMPLETION)], Vote.UP, row, reading)]


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _openai(row: Row, reading: Reading) -> Iterable[Outcome]:
    prompt = structured(row["input"])
    context = _without(row, "system") | {"tools": field(prompt, "tools") or row.get("tools")}
    prompt = field(prompt, "messages") if isinstance(prompt, dict) else row["input"]
    sides = row["preferred_output"], row["non_preferred_output"]
    return [from_values(_given(prompt), *sides, Vote.FIRST, context, reading)]


def alpaca_prompt(row: Row) -> Conversation:
    turns = []
    for exchange in items(row.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError("'history' should be a list of [question, answer] pairs")
        turns += [("user", text(exchange[0], "history")), ("assistant", text(exchange[1], "history"))]
    parts = [text(row.get(column), column) for column in ("instruction", "input")]
    turns.append(("user", "\n\n".join(part for part in parts if part.strip())))
    return with_system(tuple(turns), row.get("system"))


def _alpaca(row: Row, reading: Reading) -> Iterable[Outcome]:
    history = [{"role": role, "content": content} for role, content in alpaca_prompt(row)]
    return [from_values(history, row["chosen"], row["rejected"], Vote.FIRST, _without(row, "history"), reading)]


def _alpaca_output(row: Row, reading: Reading) -> Iterable[Outcome]:
    history = [{"role": role, "content": content} for role, content in alpaca_prompt(row)]
    vote = read_thumb(row["kto_tag"], "kto_tag", reading) if "kto_tag" in row else Vote.UP
    return [from_completion(history, row["output"], vote, _without(row, "history"), reading)]


def _two_conversations(row: Row, reading: Reading) -> Iterable[Outcome]:
    sides = (items(row[name], name) for name in ("chosen_messages", "rejected_messages"))
    return [from_values(None, next(sides), next(sides), Vote.FIRST, row, reading)]


def _alpaca_ranked(row: Row, _: Reading) -> Iterable[Outcome]:
    if not isinstance(structured(row["output"]), list):
        raise RowError("'output' is one response here, but a ranked list in the first row")
    ranked = enumerate(items(row["output"], "output"))
    return [from_ranking(alpaca_prompt(row), [(text(said, "output"), -rank) for rank, said in ranked])]


def _ultrafeedback(row: Row, _: Reading) -> Iterable[Outcome]:
    completions = items(row["completions"], "completions")
    prompt = (("user", text(row.get("instruction") or row.get("prompt"), "instruction")),)
    return [from_ranking(prompt, [(text(field(c, "response"), "response"), _rating(c)) for c in completions])]


def _rating(completion: Any) -> float | None:
    """The mean of the aspect ratings where there are any, as in most binarized copies."""
    aspects = field(completion, "annotations")
    given = aspects.values() if isinstance(aspects, dict) else []
    ratings = [r for aspect in given if (r := number(field(aspect, "rating"), "rating")) is not None]
    if ratings:
        return sum(ratings) / len(ratings)
    names = ("fine_grained_score", "overall_score", "score", "rating")
    return next((s for name in names if (s := number(field(completion, name), name)) is not None), None)


def _oasst(row: Row, _: Reading) -> Iterable[Outcome]:
    return from_tree(structured(row["prompt"]))


def _tldr(row: Row, reading: Reading) -> Iterable[Outcome]:
    info = structured(row["info"])
    subreddit, title, post, article = (
        text(field(info, name), name) for name in ("subreddit", "title", "post", "article")
    )
    parts = [
        f"SUBREDDIT: r/{subreddit}" if subreddit else "",
        f"TITLE: {title}" if title else "",
        f"POST: {post}" if post else f"ARTICLE: {article}",
        "TL;DR:",
    ]
    prompt = "\n\n".join(part for part in parts if part) if post or article else ""
    summaries = [field(summary, "text") for summary in items(row["summaries"], "summaries")]
    if len(summaries) != 2 or None in summaries:
        return [MISSING_RESPONSE]
    values = reading.vote_values
    if not values and not is_blank(row["choice"]) and label(row["choice"]) not in ("0", "1"):
        raise RowError("'choice' should be 0 or 1")
    vote = read_vote(row["choice"], "choice", values or {"0": Vote.FIRST, "1": Vote.SECOND})
    a, b = (text(summary, "summaries").removeprefix(" ") for summary in summaries)
    return [compare((("user", prompt),), a, b, vote, plain=True)]


def _winner(row: Row, values: VoteValues) -> Vote:
    return read_vote(row["winner"], "winner", values) if "winner" in row else read_one_hot(row)


def _side_by_side(row: Row, reading: Reading) -> Iterable[Outcome]:
    cells = [_given(next(row[name] for name in _PROMPT if name in row)), row["response_a"], row["response_b"]]
    vote = _winner(row, reading.vote_values)
    if isinstance(structured(cells[0]), list):
        turns = [structured(cell) for cell in cells]
        if all(isinstance(t, list) and all(isinstance(said, str | None) for said in t) for t in turns):
            return [_from_turn_lists(turns[0], turns[1], turns[2], vote, row, reading)]
    return [from_values(cells[0], cells[1], cells[2], vote, row, reading)]


def _from_turn_lists(prompts: list[Any], a: list[Any], b: list[Any], vote: Vote, row: Row, reading: Reading) -> Outcome:
    """Arena's CSV keeps each speaker's turns in a list of their own."""
    if not len(prompts) == len(a) == len(b) > 0 or None in a or None in b:
        return MISSING_RESPONSE
    sides = (
        tuple(
            (role, text(said, "response"))
            for exchange in zip(prompts, replies, strict=True)
            for role, said in zip(("user", "assistant"), exchange, strict=True)
        )
        for replies in (a, b)
    )
    return _whole_conversations(next(sides), next(sides), vote, row, reading)


def _whole_conversations(a: Conversation, b: Conversation, vote: Vote, row: Row, reading: Reading) -> Outcome:
    shared, first, second = diverging(a, b, reading)
    context = row if row.get("system") and reading.is_current() else _without(row, "system")
    return compare(in_context(shared, (first, second), context, reading), first, second, vote)


def _ends_a_reply(turns: Conversation, index: int) -> bool:
    return turns[index][0] == "assistant" and (index + 1 == len(turns) or turns[index + 1][0] != "tool")


def _arena(row: Row, reading: Reading) -> Iterable[Outcome]:
    turn = number(row.get("turn"), "turn")
    if turn is not None and (turn < 1 or not turn.is_integer()):
        raise RowError("'turn' should count from 1")
    sides = []
    for column in ("conversation_a", "conversation_b"):
        turns = messages(items(row[column], column), column, reading)
        replies = [index for index in range(len(turns)) if _ends_a_reply(turns, index)]
        if len(replies) < (turn or 1):
            return [MISSING_RESPONSE]
        # MT-bench stores both turns in every row, and `turn` says which one was judged.
        sides.append(turns[: replies[int(turn) - 1 if turn else -1] + 1])
    return [_whole_conversations(sides[0], sides[1], _winner(row, reading.vote_values), row, reading)]


_PAIR = (("chosen",), ("rejected",))
_ALPACA_EXTRAS = ("input", "history", "system")
_BUT_SYSTEM = CONTEXT[1:]
IMPLICIT = Shape("trl-implicit-prompt", _PAIR, _trl, CONTEXT)
HH = Shape("hh", _PAIR, _trl, CONTEXT)

_ALPACA_RANKED = Shape("alpaca-ranked", (("instruction",), ("output",)), _alpaca_ranked, _ALPACA_EXTRAS)
_unvoted = partial(Shape, optional=CONTEXT, is_thumbs=True, has_votes=False)
_ALPACA_OUTPUT = _unvoted("alpaca-output", _ALPACA_RANKED.needs, _alpaca_output, optional=("input", *CONTEXT))
# The first that fits wins, so shapes that need more come before those that need less.
SHAPES = (
    Shape("trl", (("prompt",), *_PAIR), _trl, CONTEXT),
    Shape("orca", (("question",), *_PAIR), _orca, CONTEXT),
    Shape("sharegpt", (("conversations",), *_PAIR), _sharegpt, CONTEXT),
    Shape("alpaca", (("instruction",), *_PAIR), _alpaca, ("input", *CONTEXT)),
    Shape("messages", (("messages",), *_PAIR), _messages, CONTEXT),
    IMPLICIT,
    Shape("side-by-side", (_PROMPT, ("response_a",), ("response_b",), _WINNER), _side_by_side, CONTEXT),
    Shape("arena", (("conversation_a",), ("conversation_b",), _WINNER), _arena, ("turn", *CONTEXT)),
    Shape("ms-swift", (("messages",), ("rejected_response", "rejected_messages")), _swift, CONTEXT),
    Shape("tldr", (("info",), ("summaries",), ("choice",)), _tldr),
    Shape("openai", (("input",), ("preferred_output",), ("non_preferred_output",)), _openai, _BUT_SYSTEM),
    Shape("ultrafeedback", (("instruction", "prompt"), ("completions",)), _ultrafeedback),
    Shape("two-conversations", (("chosen_messages",), ("rejected_messages",)), _two_conversations, CONTEXT),
    Shape("alpaca-rated", (("instruction",), ("output",), ("kto_tag",)), _alpaca_output, ("input", *CONTEXT), True),
    _ALPACA_RANKED,
    Shape("oasst", (("message_tree_id",), ("prompt",)), _oasst),
    Shape("ms-swift-query", (("query",), ("response",), ("rejected_response",)), _swift_query, CONTEXT),
    Shape("thumbs", ((*_PROMPT, "messages"), _COMPLETION, _LABEL), _thumbs, CONTEXT, is_thumbs=True),
    Shape("rated-conversations", (("messages", "conversations"), _LABEL), _rated_conversation, CONTEXT, is_thumbs=True),
    _unvoted("prompt-completion", (_ASKED, _COMPLETION), _prompt_and_completion),
    _unvoted("conversations", (_CONVERSATION,), _conversation),
)


def shape_of(columns: Collection[str]) -> Shape | None:
    return next((shape for shape in SHAPES if not shape.missing(columns)), None)


def refine(shape: Shape, row: Row) -> Shape:
    """Tell apart by their values the shapes that have the same columns."""
    if shape is IMPLICIT and (is_transcript(row["chosen"]) or is_transcript(row["rejected"])):
        return HH
    if shape is _ALPACA_RANKED:
        ranked = structured(row["output"])
        if not (isinstance(ranked, list) and all(isinstance(said, str) for said in ranked)):
            return _ALPACA_OUTPUT
    return shape


def nearest_shape(columns: Collection[str]) -> Shape | None:
    """Find the shape that these columns come closest to, if they have at least half of one."""
    best = max(
        (shape for shape in SHAPES if shape.has_votes and shape.missing(columns)),
        key=lambda shape: (1 - len(shape.missing(columns)) / len(shape.needs), len(shape.needs)),
    )
    # Only a row's values could show that Alpaca's outputs are ranked.
    best = _ALPACA_OUTPUT if best is _ALPACA_RANKED else best
    return best if 2 * len(best.missing(columns)) <= len(best.needs) else None
