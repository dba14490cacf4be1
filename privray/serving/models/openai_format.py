"""OpenAI's requests and replies. What a request asks for and cannot have is refused, not ignored."""

import secrets
import time
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from privray.data.pairs import Conversation
from privray.generation.protocols import Sampling
from privray.serving.catalogue import Ask, Piece, Prompt, Weights, Word

MAX_CHOICES = 128
# A length limit makes pydantic refuse half a character, which no tokenizer takes.
Text = Annotated[str, Field(max_length=1 << 21)]
Stop = Annotated[str, Field(max_length=256)]
Tokens = Annotated[list[StrictInt], Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Json = dict[str, Any]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class ChatMessage(BaseModel):
    """Other fields are let through, as clients send back the whole message that they received."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[TextPart]


Messages = Annotated[list[ChatMessage], Field(min_length=1)]


def conversation(prompt: str | list[ChatMessage]) -> Conversation:
    if isinstance(prompt, str):
        return (("user", prompt),)
    return tuple(
        (
            turn.role.replace("developer", "system"),
            turn.content if isinstance(turn.content, str) else "".join(part.text for part in turn.content),
        )
        for turn in prompt
    )


class StreamOptions(BaseModel):
    include_usage: bool = False


class Generation(_Body):
    model: Text
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="not OpenAI's; 0 or -1 keeps every token")
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=300)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Text | None = None

    def _ask(self, weights: Weights, prompts: list[Prompt], max_tokens: int | None, **more: Any) -> Ask:
        given = self.model_dump(include={"temperature", "presence_penalty", "frequency_penalty", "logit_bias", "seed"})
        sampling = Sampling(
            **given, top_p=max(self.top_p, 1e-6), top_k=max(self.top_k, 0), logprobs=more.pop("logprobs")
        )
        stops = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return Ask(weights, prompts, max_tokens, sampling, self.n, stops, stream=self.stream, **more)


class PlainText(_Body):
    type: Literal["text"]


def _no_tools(tools: Any) -> Any:
    if tools:
        raise ValueError("is not supported")
    return tools


class ChatRequest(Generation):
    messages: Messages
    max_tokens: int | None = Field(None, ge=1, description="default: as many as fit")
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    response_format: PlainText | None = None
    store: Literal[False] = False
    # Many clients send these whether or not they have tools.
    tools: Annotated[list[Any], Field(max_length=0), BeforeValidator(_no_tools)] = Field([], description="only []")
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def ask(self, weights: Weights) -> Ask:
        most = self.max_completion_tokens or self.max_tokens
        return self._ask(
            weights, [conversation(self.messages)], most, logprobs=self.top_logprobs if self.logprobs else None
        )


class CompletionRequest(Generation):
    prompt: Text | Tokens | Annotated[list[Text], Field(min_length=1)] | Annotated[list[Tokens], Field(min_length=1)]
    max_tokens: int = Field(16, ge=0)
    logprobs: Likeliest | None = None
    echo: bool = False
    best_of: int | None = Field(None, description="only 1 or n")

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the prompts times n may come to at most {MAX_CHOICES}")
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported")
        return self

    def ask(self, weights: Weights) -> Ask:
        return self._ask(weights, self.prompts, self.max_tokens, logprobs=self.logprobs, echo=self.echo)


class ScoreRequest(_Body):
    model: Text
    prompt: Text | Messages
    responses: list[Text] = Field(min_length=1, max_length=MAX_CHOICES)


class Reply:
    def __init__(self, model: str, prompt_tokens: int, *, is_chat: bool, has_logprobs: bool) -> None:
        self._is_chat, self._has_logprobs = is_chat, has_logprobs
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self.prompt_tokens, self.completion_tokens = prompt_tokens, 0
        self._offsets: Counter[int] = Counter()

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece, "message") for piece in pieces]
        return self._body("chat.completion", choices) | {"usage": self._usage()}

    def chunk(self, piece: Piece) -> Json:
        return self._body("chat.completion.chunk", [self._choice(piece, "delta")])

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage()}

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind if self._is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _choice(self, piece: Piece, holder: str) -> Json:
        self.completion_tokens += piece.tokens
        # Clients join a stream's deltas field by field, so the role is said once.
        role = {} if piece.choice in self._offsets else {"role": "assistant"}
        said: Json
        offsets = []
        self._offsets[piece.choice] += 0
        for word in piece.words:
            offsets.append(self._offsets[piece.choice])
            self._offsets[piece.choice] += len(word.text)
        if self._is_chat:
            said, logprobs = {holder: {**role, "content": piece.text}}, _chat_logprobs(piece.words)
        else:
            said, logprobs = {"text": piece.text}, _completion_logprobs(piece.words) | {"text_offset": offsets}
        shown = logprobs if self._has_logprobs else None
        return {"index": piece.choice, **said, "logprobs": shown, "finish_reason": piece.finish_reason}


def _chat_logprobs(words: list[Word]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        # A token that is part of a character has no text to take bytes from.
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    return {"content": [entry(*word[:2]) | {"top_logprobs": [entry(*top) for top in word.likeliest]} for word in words]}


def _completion_logprobs(words: list[Word]) -> Json:
    def likeliest(word: Word) -> Json | None:
        # The token itself is always among them. Where two are spelt alike, the likelier stands.
        return None if word.logprob is None else dict([(word.text, word.logprob), *reversed(word.likeliest)])

    return {
        "tokens": [word.text for word in words],
        "token_logprobs": [word.logprob for word in words],
        "top_logprobs": list(map(likeliest, words)),
    }
