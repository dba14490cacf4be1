"""The cluster's half of a Ray job. It runs on the head node."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from privray.jobs.sending import without_owners_figures
from privray.jobs.steps import Job, Step
from privray.runtime.console import say
from privray.runtime.errors import PrivRayError
from privray.runtime.jobs import CHECKED, RESULT, read_request
from privray.workflows.system_errors import explained, one_line


def carry_out(request: dict[str, Any]) -> dict[str, Any]:
    # On a shared file system, relative paths mean what they did to the submitter.
    with suppress(OSError):
        os.chdir(request["folder"])
    for name, place in request["places"].items():
        # A folder on the submitter's machine does not displace the cluster's own.
        if "://" in place or not os.environ.get(name):
            os.environ[name] = place
    if "serve" in request:
        from privray.jobs.submit import serve_in_a_job

        return {"command": "serve", **serve_in_a_job(request["serve"])}

    from privray.jobs.preflight import check_job
    from privray.jobs.running import run_job

    job = Job(**request["job"] | {"steps": [Step(**step) for step in request["job"]["steps"]]})
    checked = check_job(job, on_cluster=True)
    say(CHECKED)
    return checked if request["only_check"] else without_owners_figures(run_job(job))


def main() -> int:
    try:
        with explained(None, needs_resume=False):
            result = carry_out(read_request())
    except (PrivRayError, OSError) as error:
        result = {"error": one_line(error), "exit_code": getattr(error, "exit_code", 1)}
    # A progress bar may have left its line open.
    say("")
    say(f"{RESULT}{json.dumps(result)}")
    return result.get("exit_code", 0)


if __name__ == "__main__":
    sys.exit(main())
