"""Ray's Jobs API. A job's log is its only way back, so it ends with one line that holds the result."""

import base64
import json
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tenacity import Retrying, retry_if_exception_message, stop_after_delay, wait_fixed

import privray
from privray.runtime.cluster import NO_TELEMETRY, environment, silence_telemetry
from privray.runtime.console import JOB_REQUEST, harmless
from privray.runtime.errors import BudgetError, ChoiceError, InputError, PrivRayError, first_line
from privray.runtime.locations import is_url

CHECKED, RESULT = "The cluster passed its checks.", "privray-result: "
_DRIVER = "privray.jobs.driver"
_CODE = ("py", "html", "md", "css", "js")


def is_jobs_address(address: str | None) -> bool:
    return is_url(address or "")


def read_request() -> dict[str, Any]:
    return json.loads(base64.b64decode(os.environ[JOB_REQUEST]))


class Jobs:
    def __init__(self, address: str | None) -> None:
        usual = os.environ.get("RAY_ADDRESS")
        self.address = (address or (usual if usual and is_jobs_address(usual) else "http://127.0.0.1:8265")).rstrip("/")
        if not is_jobs_address(self.address):
            raise InputError("--address should be the URL of Ray's Jobs API, such as http://127.0.0.1:8265")
        silence_telemetry()
        if os.environ.get("RAY_AUTH_TOKEN"):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray").setLevel(logging.ERROR)
        # Ray would let RAY_ADDRESS overrule the argument.
        with environment({"RAY_API_SERVER_ADDRESS": self.address}), self._explained():
            self._client = JobSubmissionClient(self.address)

    def start(self, name: str, request: dict[str, Any], variables: dict[str, str], *, ship_code: bool) -> str:
        """Submit a job. Of this machine's files only PrivRay's package is sent, and of its environment `variables`."""
        # Ray fills in anything like ${NAME} in a variable.
        encoded = base64.b64encode(json.dumps(request).encode()).decode()
        settings = NO_TELEMETRY | variables | {JOB_REQUEST: encoded, "RAY_JOB_STOP_WAIT_TIME_S": "30"}
        package = Path(privray.__file__).parent
        code = {"py_modules": [str(package)], "excludes": ["*", "!*/", *(f"!*.{kind}" for kind in _CODE)]}
        # Ray finds `python` by PATH, which is not its own if it was started from a venv that was never activated.
        has_ray = "import importlib.util as u, sys; sys.exit(not u.find_spec('ray'))"
        python = f'p=python; $p -c "{has_ray}" 2>/dev/null || p={shlex.quote(sys.executable)}'
        # A head that has just started answers some time before it can take jobs.
        patiently = Retrying(
            retry=retry_if_exception_message(match=r"(?s).*No available agent"),
            stop=stop_after_delay(120),
            wait=wait_fixed(2),
            reraise=True,
        )
        with self._explained():
            return patiently(
                self._client.submit_job,
                submission_id=f"privray-{secrets.token_hex(5)}",
                entrypoint=f'{python}; exec "$p" -P -m {_DRIVER}',
                runtime_env={"env_vars": settings, **(code if ship_code else {})},
                metadata={"privray": name},
            )

    def all(self) -> list[dict[str, Any]]:
        with self._explained():
            jobs = [job for job in self._client.list_jobs() if "privray" in (job.metadata or {}) and job.submission_id]
        return [_described(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def status(self, job: str) -> dict[str, Any]:
        with self._explained(job):
            return _described(self._client.get_job_info(job))

    def log(self, job: str) -> tuple[str, dict[str, Any] | None]:
        """Give a job's whole lines so far, and apart from them its result."""
        with self._explained(job):
            text = self._client.get_job_logs(job)
        lines = [f"{line}\n" for line in text.split("\n")[:-1]]
        results = [json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT)]
        shown = "".join(line for line in lines if not line.startswith(RESULT) and _DRIVER not in line)
        return harmless(shown.replace("\r", "\n")), results[-1] if results else None

    def follow(self, job: str, until: str | None = None, seconds: float = float("inf")) -> dict[str, Any] | None:
        """Show the log as it grows. Gives the result, raises the job's error, or gives None if it is still running."""
        shown, deadline = 0, time.monotonic() + seconds
        try:
            while True:
                status, (text, result) = self.status(job), self.log(job)
                print(text[shown:], end="", file=sys.stderr, flush=True)
                shown = len(text)
                if status["ended"]:
                    return _outcome(status, result)
                if (until and until in text) or time.monotonic() > deadline:
                    return None
                time.sleep(1)
        except KeyboardInterrupt:
            raise PrivRayError(f"job {job} goes on; `privray jobs stop {job}` ends it") from None

    def stop(self, job: str) -> dict[str, Any]:
        with self._explained(job):
            self._client.stop_job(job)
        deadline = time.monotonic() + 60
        while not (status := self.status(job))["ended"] and time.monotonic() < deadline:
            time.sleep(0.5)
        return status

    @contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(f"Ray at {self.address} needs its own token in RAY_AUTH_TOKEN") from None
        except OSError:
            later = f"; job {job} may be running still" if job else ""
            raise PrivRayError(f"Ray's Jobs API does not answer at {self.address}{later}") from None
        except (RuntimeError, ValueError) as error:
            if job and "404" in str(error):
                raise InputError(f"Ray at {self.address} has no job {job}") from None
            raise PrivRayError(f"{self.address} is not a working Ray Jobs API: {first_line(error)[:200]}") from None


def _described(job: Any) -> dict[str, Any]:
    def when(milliseconds: int | None) -> str | None:
        return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat() if milliseconds else None

    is_over, state = job.status.is_terminal(), job.status.value.lower()
    code = 0 if state == "succeeded" else job.driver_exit_code if job.driver_exit_code in (2, 3) else 1
    return {
        "job": job.submission_id,
        "name": (job.metadata or {}).get("privray"),
        "status": state,
        "exit_code": code if is_over else None,
        "started": when(job.start_time),
        "ended": when(job.end_time or job.start_time) if is_over else None,
        "message": first_line(Exception(job.message)) if job.message else None,
    }


def _outcome(status: dict[str, Any], result: dict[str, Any] | None) -> dict[str, Any]:
    if status["status"] == "stopped":
        raise PrivRayError(f"job {status['job']} was stopped; submit it again to go on")
    if result is None:
        raise PrivRayError(f"job {status['job']} ended with no result: {status['message']}")
    if "error" in result:
        refusal = ChoiceError if "\n" in result["error"] else InputError
        raise {2: refusal, 3: BudgetError}.get(result["exit_code"], PrivRayError)(result["error"])
    return result
