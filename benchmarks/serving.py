"""`privray serve`: charges a second, and tokens a second beside the bare engine.

The bare engine is the one that a replica holds, stepped in a loop with no HTTP, Ray or text. It gets the same
prompts and the same number at once. The server's clients share its machine. The CPU time of all the server's
processes is set beside the bare engine's too; use --threads 1 for that.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from benchmarks import common, cpu_time
from privray.generation.protocols import Sampling, Sequence
from privray.models.source import find_model
from privray.runtime.cluster import silence_telemetry
from privray.runtime.process import thread_variables

PROMPT_TOKENS = 32


@contextmanager
def serving(*words: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as home:
        environment = common.environment(Path(home)) | {"PRIVRAY_TOKEN": uuid.uuid4().hex}
        with subprocess.Popen(common.command("serve", *words), env=environment, stdout=subprocess.PIPE) as server:
            try:
                url = json.loads(server.stdout.readline())["url"]
                yield {"base_url": url, "headers": {"Authorization": f"Bearer {environment['PRIVRAY_TOKEN']}"}}
            finally:
                server.terminate()


def timed(site: dict[str, Any], clients: int, items: list[Any], call: Callable[..., Awaitable[Any]]) -> list[float]:
    """Each call's seconds, and last those of them all."""

    async def run() -> list[float]:
        waiting, seconds, started = iter(items), [], time.perf_counter()

        async def client() -> None:
            for item in waiting:
                began = time.perf_counter()
                await call(session, item)
                seconds.append(time.perf_counter() - began)

        async with aiohttp.ClientSession(**site, raise_for_status=True) as session:
            await asyncio.gather(*(client() for _ in range(clients)))
        return [*seconds, time.perf_counter() - started]

    return asyncio.run(run())


def charges(options: Any) -> tuple[list[dict[str, Any]], Any]:
    """A charge is a reservation and its commit."""

    async def open_account(session: Any, name: str) -> None:
        await session.post("/budget/accounts", json={"name": name, "unit": "vote", "epsilon": 1e6})

    async def charge(session: Any, name: str) -> None:
        body = {"unit": "vote", "epsilon": 0.1, "idempotency_key": uuid.uuid4().hex}
        reserved = await (await session.post(f"/budget/accounts/{name}/charges", json=body)).json()
        await (await session.post(f"/budget/charges/{reserved['id']}/commit")).read()

    rows = []
    for ledger in [None, *filter(None, [options.postgres])]:
        with serving("--port", options.port, *(["--ledger", ledger] if ledger else [])) as site:
            for clients in options.clients:
                timed(site, 1, [name := uuid.uuid4().hex], open_account)
                timed(site, clients, [name] * 20, charge)
                *each, total = timed(site, clients, [name] * options.charges, charge)
                p50, p99 = np.percentile(each, [50, 99]) * 1000
                figures = {
                    "charges a second": round(len(each) / total, 1),
                    "p50, ms": round(p50),
                    "p99, ms": round(p99),
                }
                rows.append({"ledger": "PostgreSQL" if ledger else "SQLite", "clients": clients, **figures})
    return rows, rows


def prompts(clients: int, round_number: int) -> list[list[int]]:
    """New ones each round, so that no prefix cache helps."""
    shape = (max(clients, 3), PROMPT_TOKENS)
    return np.random.default_rng([clients, round_number]).integers(1000, 20_000, shape).tolist()


def bare(options: Any) -> None:
    """Answers each line of stdin with one round's seconds, so that it and the server can take turns."""
    import torch

    from privray.generation.local import start_engine

    answers, sys.stdout = os.fdopen(os.dup(1), "w", buffering=1), sys.stderr
    os.dup2(2, 1)
    source = find_model(options.model)
    torch.set_num_threads(options.threads)
    engine = start_engine(options.engine, source, 512)
    for line in sys.stdin:
        (clients, waiting, tokens), made, started = json.loads(line), {}, time.perf_counter()
        while waiting or made:
            while waiting and len(made) < clients:
                made[name := uuid.uuid4().hex] = 0
                engine.add(Sequence(name, waiting.pop(0), None, tokens, Sampling(temperature=0), False))
            for step in engine.step():
                made[step.sequence] += 1
            if done := [name for name, count in made.items() if count == tokens]:
                engine.remove(done)
                made = {name: count for name, count in made.items() if name not in done}
        print(time.perf_counter() - started, file=answers)


def tokens(options: Any) -> tuple[list[dict[str, Any]], Any]:
    from privray.models.loading import own_end_tokens

    never_ends = dict.fromkeys(own_end_tokens(find_model(options.model)), -100)

    def served(clients: int, asked: list[list[int]], count: int, stream: bool) -> float:
        async def complete(session: Any, prompt: list[int]) -> None:
            body = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 0, "logit_bias": never_ends}
            body |= {"stream": stream, "stream_options": {"include_usage": True}}
            answer = await (await session.post("/v1/completions", json=body)).text()
            last = answer.split("data: ")[-2] if stream else answer
            assert json.loads(last)["usage"]["completion_tokens"] == count

        return timed(site, clients, asked, complete)[-1]

    def alone(*job: Any) -> float:
        print(json.dumps(job), file=engine.stdin, flush=True)
        return float(engine.stdout.readline())

    words = ["--engine", options.engine, "--threads", options.threads, "--max-context", 512, "--port", options.port]
    environment = thread_variables(options.threads) | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | environment}
    rows, raw = [], []
    with (
        subprocess.Popen([sys.executable, "-m", "benchmarks.serving", "bare", *sys.argv[2:]], **pipes) as engine,
        serving(f"m={options.model}", "--allow-non-private", *words) as site,
    ):
        server = Paused()
        for clients in options.clients:
            alone(clients, prompts(clients, 0), 4)
            served(clients, prompts(clients, 0), 4, True)
            rates: dict[str, list[float]] = {"bare": [], "served": [], "streamed": []}
            spent: dict[str, list[Counter[str]]] = {name: [] for name in rates}
            for number in range(1, options.rounds + 1):
                made = len(asked := prompts(clients, number)) * options.max_tokens
                with server, counting(engine.pid, spent["bare"]):
                    rates["bare"].append(made / alone(clients, asked, options.max_tokens))
                for name, own in (("served", asked), ("streamed", prompts(clients, number + 99))):
                    with counting(server.pid, spent[name]):
                        rates[name].append(made / served(clients, own, options.max_tokens, name == "streamed"))
            row = {"engine": options.engine, "clients": clients, "bare": common.spread(rates["bare"], 1)}
            for name in ("served", "streamed"):
                ratios = [ours / theirs for ours, theirs in zip(rates[name], rates["bare"], strict=True)]
                row |= {name: common.spread(rates[name], 1), f"{name}, to bare": common.spread(ratios)}
                ratios = [
                    theirs.total() / ours.total() for ours, theirs in zip(spent[name], spent["bare"], strict=True)
                ]
                row[f"{name}, by CPU time"] = common.spread(ratios)
            rows.append(row | {"CPU time, streamed": cpu_time.shares(sum(spent["streamed"], Counter()))})
            raw.append({"clients": clients, **rates, "cpu": spent})
    return rows, raw


@contextmanager
def counting(pid: int, spent: list[Counter[str]]) -> Iterator[None]:
    before = cpu_time.read(pid)
    yield
    spent.append(cpu_time.between(before, cpu_time.read(pid)))


class Paused:
    """Ray's idle processes would slow the bare engine too, so they are stopped while it runs."""

    def __init__(self) -> None:
        [self._server] = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        self.pid = self._server.pid

    def __enter__(self) -> None:
        self._family = [self._server, *self._server.children(recursive=True)]
        for process in self._family:
            process.suspend()

    def __exit__(self, *_: object) -> None:
        for process in self._family:
            process.resume()
        # Timers that came due meanwhile all fire now.
        time.sleep(1)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("what", choices=["charges", "tokens", "bare"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--charges", type=int, default=500)
    parser.add_argument("--postgres", help="the URL of an empty database, to measure as well")
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="transformers")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="the engine's, on CPUs")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    silence_telemetry()
    if options.what == "bare":
        bare(options)
    else:
        common.report(*(charges if options.what == "charges" else tokens)(options), options.json)


if __name__ == "__main__":
    main()
