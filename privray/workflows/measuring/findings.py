"""Save what a command has measured."""

import json
from typing import Any

from privray.runtime.home import new_owner_file
from privray.runtime.storage import write_atomically


def save_findings(
    command: str,
    result: dict[str, Any],
    *,
    report_key: str = "report",
    page_only: dict[str, Any] | None = None,
    **private: Any,
) -> dict[str, Any]:
    """Keep the findings, and a page of them, in the owner's folder. Results get printed, so text is `page_only`."""
    from privray.reports.pages import write_findings

    saved = new_owner_file("evaluations", ".json")
    result = result | {report_key: str(saved.with_suffix(".html"))}
    write_atomically(saved, json.dumps({"format_version": 1, **private, **result}, indent=2))
    write_findings(saved.with_suffix(".html"), command, result | (page_only or {}), is_private=True)
    return result | {"saved": str(saved)}
