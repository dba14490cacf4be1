"""A voting endpoint that never stores a true vote.

    VOTE_KEY=$(openssl rand -hex 32) uvicorn voting_endpoint:app --app-dir examples
    privray release votes.jsonl --already-randomized --epsilon 1 --id-column id --out released

Keep the key apart from the database, and the same from start to start. Log no request bodies.
"""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Header
from pydantic import BaseModel

import privray

EPSILON = 1
app = FastAPI()


class Ballot(BaseModel):
    prompt: str
    response_a: str
    response_b: str
    vote: Literal["a", "b", "tie"]


def database() -> sqlite3.Connection:
    connection = sqlite3.connect(os.environ.get("VOTE_DATABASE", "votes.sqlite"), isolation_level=None)
    connection.execute(
        "CREATE TABLE IF NOT EXISTS votes (id INTEGER PRIMARY KEY AUTOINCREMENT, voter, prompt, response_a, response_b,"
        " winner, UNIQUE (voter, prompt, response_a, response_b))"
    )
    return connection


@app.post("/votes", status_code=204)
def cast(ballot: Ballot, x_user: Annotated[str, Header(min_length=1)]) -> None:
    """`X-User` stands for whoever your sign-in says this is."""
    texts = ballot.model_dump(exclude={"vote"})
    key = bytes.fromhex(os.environ["VOTE_KEY"])
    answer = privray.randomize_vote(ballot.vote, epsilon=EPSILON, key=key, voter=x_user, **texts)
    first, second = sorted((ballot.response_a, ballot.response_b))
    winner = "a" if texts[f"response_{answer}"] == first else "b"
    with closing(database()) as connection:
        row = (x_user, ballot.prompt, first, second, winner)
        connection.execute("INSERT OR IGNORE INTO votes VALUES (NULL, ?, ?, ?, ?, ?)", row)


def export(path: Path) -> None:
    with closing(database()) as connection:
        connection.row_factory = sqlite3.Row
        path.write_text("".join(json.dumps(dict(row)) + "\n" for row in connection.execute("SELECT * FROM votes")))
