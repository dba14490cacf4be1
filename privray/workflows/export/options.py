"""The options of `privray export`."""

from typing import Literal

from pydantic import Field

from privray.workflows.options import LedgerOptions, Location


class ExportOptions(LedgerOptions):
    run: Location = Field(description="a finished run, or its model's folder")
    out: Location = Field(description="a new or empty folder, or an s3:// URI; the model goes in its model/")
    precision: Literal["fp32", "bf16"] | None = Field(
        None,
        description="the weights' number format: bf16 keeps what was learnt when a GPU server loads it, and fp32 gives "
        "the run's exact logits, but only while it is loaded in fp32 (default: bf16)",
    )
