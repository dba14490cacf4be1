"""The options of the commands whose workflow is a single file."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from privray.ledger.names import Name, Purpose, require_accounts_suit
from privray.workflows.options import (
    Column,
    Count,
    LedgerOptions,
    Location,
    Locations,
    Options,
    ReadingOptions,
    Template,
    Words,
    as_list,
    flag,
)


class InspectOptions(ReadingOptions):
    finds_columns: ClassVar[bool] = True

    data: Locations = Field(description="private preference data: files, folders, globs or URIs")
    samples: Annotated[int, Field(ge=0)] = Field(2, description="how many pairs to show")
    model: Location | None = Field(
        None, description="show the first example as this model will see it (default: show only the text)"
    )
    chat_template: Template | None = Field(
        None, description="with --model, a Jinja file that lays out conversations (default: the model's own)"
    )
    max_length: Annotated[int, Field(ge=8)] = Field(
        1024, description="with --model, the most tokens of a prompt and one response"
    )

    @model_validator(mode="after")
    def _tokens_need_a_model(self) -> Self:
        if not self.model and (given := self.given("chat_template", "max_length")):
            raise ValueError(f"{flag(given[0])} needs --model")
        return self

    @property
    def takes_conversations(self) -> bool:
        return True


class ScrubOptions(ReadingOptions):
    finds_columns: ClassVar[bool] = True

    data: Locations = Field(description="private preference data: files, folders, globs or URIs")
    out: Location = Field(description="a new .jsonl or .parquet file, which is as private as the data")
    annotator_column: Column = Field(
        None,
        description="the column that says who voted, so that two people's rows never count as duplicates "
        "(default: one with a name such as worker or user_id)",
    )
    max_per_annotator: Count | None = Field(None, description="the most votes to keep from each person (default: all)")
    similarity: Annotated[float, Field(ge=0.5, le=1)] = Field(
        0.85, description="how alike the prompts and both responses must be for two pairs to be near-duplicates"
    )
    spacy_model: Location = Field(
        "en_core_web_sm", description="the spaCy model that finds names: an installed one, or its folder"
    )

    @property
    def annotator_cap(self) -> int | None:
        return self.max_per_annotator

    @property
    def takes_conversations(self) -> bool:
        return True


class VerifyOptions(LedgerOptions):
    folder: Location = Field(description="the folder to check: a release, a run, or a run's model")
    public_key: Location | None = Field(
        None,
        description="require a signature by this public key, given as text or as a file (default: the key of --ledger)",
    )


class SignOffOptions(VerifyOptions):
    folder: Location = Field(description="any folder with a receipt: a release, a run, a model or synthetic pairs")
    out: Location = Field(description="a new .html file for the page")


class ExportOptions(LedgerOptions):
    run: Location = Field(description="a finished run, or its model's folder")
    out: Location = Field(description="a new or empty folder, or an s3:// URI; the model goes in its model/")
    precision: Literal["fp32", "bf16"] | None = Field(
        None,
        description="the weights' number format: bf16 keeps what was learnt when a GPU server loads it, and fp32 gives "
        "the run's exact logits, but only while it is loaded in fp32 (default: bf16)",
    )


class SealOptions(LedgerOptions):
    model: Location = Field(description="the folder of a model or an adapter that another trainer saved")
    from_: Location = Field(description="the release, synthetic set or reward run that it was trained on")
    out: Location = Field(description="a new or empty folder, or an s3:// URI; the model is copied to its model/")
    base: Location | None = Field(
        None, description="the model that training began from (default: an adapter's own base, or else not named)"
    )
    by: Annotated[str, Field(pattern=r"^[\w .,'@()-]{1,100}$")] | None = Field(
        None, description="who vouches that training saw no other private data (default: your login name)"
    )


class BiasOptions(Options):
    models: Locations = Field(
        description="the runs, sweeps or models to compare; the first run's base model is added in front"
    )
    benchmark: Annotated[Words, Field(min_length=1)] = Field(
        description="a benchmark and its file, as NAME=FILE, where NAME is crows, stereoset, bold, adult or bbq"
    )
    max_items: Count | None = Field(
        None, description="take a random sample of this many items from each benchmark (default: all)"
    )
    classifier: Location = Field(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        description="the model that scores BOLD's completions; it needs a label `negative` or `toxic`",
    )


class AccountOptions(LedgerOptions):
    name: str = Field(min_length=1, max_length=200, description="the account's name")


class NewAccountOptions(LedgerOptions):
    name: Name = Field(description="the account's name")
    unit: Literal["vote", "record", "annotator-votes", "annotator-records"] = Field(
        description="what ε covers: one vote, one record with its text, or all of one person's votes or records"
    )
    epsilon: Annotated[float, Field(gt=0, le=1e6)] = Field(
        description="the most ε that all runs on the account may spend; it can never be raised"
    )
    delta: Annotated[float, Field(ge=0, lt=1)] | None = Field(
        None, description="the cap on the total δ (default: 0 for votes, 0.0001 for records)"
    )
    composition: Literal["sum", "renyi"] = Field(
        "sum",
        description="how runs add up: by summing ε, or by Rényi accounting, which fits more dp-sgd and synth runs",
    )
    purpose: Purpose | None = Field(
        None, description="what the data may be used for, to show on the sign-off page (default: not stated)"
    )


class ChargeOptions(LedgerOptions):
    charge: str = Field(description="the id of a reservation that a killed run left behind")


class HistoryOptions(LedgerOptions):
    account: Name | None = Field(None, description="show only this account's events (default: all)")
    out: Location | None = Field(
        None, description="export the events to this new .csv or .jsonl file (default: print them)"
    )


class TokenOptions(LedgerOptions):
    name: Name = Field(description="the token's name, which the history shows")


class NewTokenOptions(TokenOptions):
    role: Literal["read", "spend", "admin"] = Field(
        description="read may use the models and see accounts, spend may charge --account, and admin may do anything"
    )
    account: Annotated[list[Name], BeforeValidator(as_list)] = Field(
        [], description="an account that a token with --role spend may charge (default: no account)"
    )

    @model_validator(mode="after")
    def _only_spenders_have_accounts(self) -> Self:
        require_accounts_suit(self.role, self.account)
        return self
