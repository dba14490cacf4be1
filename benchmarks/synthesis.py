"""Tokens a second through `synth`'s pools, beside the bare engine with every prompt at once.

Each has a process of its own, and they take turns. The pipeline's clock runs from its first generated
token until the pairs are on disk, so it covers scoring and writing. Start-up is given apart.
The CPU time of all its processes is counted too, up to its last shard; use --threads 1 for that.
"""

import json
import os
import pickle
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import common, cpu_time
from privray.artifacts.rewards import rewards_begun_with
from privray.data.prompts import store_prompts
from privray.generation.protocols import ResponseSettings
from privray.methods.rules import Workspace
from privray.models.source import find_model
from privray.runtime.cluster import silence_telemetry
from privray.runtime.process import thread_variables
from privray.workflows.synth import generating
from privray.workflows.synth import workflow as synth
from privray.workflows.synth.options import SynthOptions

PROMPTS = common.DATA / "prompts" / "alpaca_eval_805.json.gz"
SAMPLE = Path(__file__).parents[1] / "examples" / "help_desk_held_out.jsonl"


def bare(options: Any) -> dict[str, Any]:
    from privray.generation.local import LocalGenerator
    from privray.generation.vllm_engine import start_vllm
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        prompts = list(store_prompts(str(PROMPTS), options.prompts, Path(folder)).stretch())
    started = time.time()
    sampling = ResponseSettings(5, options.max_new_tokens, 0.9)
    generator = LocalGenerator.of(find_model(options.model), options.engine, sampling)
    if options.engine == "vllm":
        from vllm import SamplingParams

        encoder = PairEncoder(load_tokenizer(generator.source), generator.context)
        inputs = [{"prompt_token_ids": encoder.prompt_tokens(prompt)} for prompt in prompts]
        stops = {"stop_token_ids": list(encoder.end_tokens), "detokenize": False}
        parameters = SamplingParams(n=5, temperature=0.9, max_tokens=options.max_new_tokens, seed=0, **stops)
        llm, began, cpu = start_vllm(generator.source, generator.context), time.time(), time.process_time()
        answers = llm.generate(inputs, parameters, use_tqdm=False)
        tokens = sum(len(output.token_ids) for answer in answers for output in answer.outputs)
    else:
        engine, began, cpu = generator.start(), time.time(), time.process_time()
        tokens = engine.generate(prompts, 0).tokens
    spent = {"engine": time.process_time() - cpu}
    return {"tokens": tokens, "seconds": time.time() - began, "start_up": began - started, "cpu": spent}


@dataclass
class Marked:
    """A generator that notes every process's CPU time in `file` as its first shard arrives."""

    generator: Any
    driver: int
    file: Path

    @property
    def engine(self) -> str:
        return self.generator.engine

    def start(self) -> "Marked":
        self._started = self.generator.start()
        return self

    def generate(self, *given: Any) -> Any:
        with suppress(FileExistsError), self.file.open("xb") as file:
            pickle.dump(cpu_time.read(self.driver), file)
        return self._started.generate(*given)


def pipeline(options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(common.environment(Path(name, "home")))
        out, started = Path(name, "set"), time.time()
        given = {"generator": options.model, "engine": options.engine, "max_new_tokens": options.max_new_tokens}
        job = SynthOptions.parse(data=SAMPLE, prompts=PROMPTS, max_prompts=options.prompts, epsilon=4, out=out, **given)
        generation = synth._begin(job, Workspace(out, Path(name), Path(name), None))
        generators, scorers = generation.pools
        mark, spent, stream = Path(name, "mark"), Counter(), generating.stream

        def counted(shards: Any, generator: Any, *rest: Any) -> Any:
            for done, work in enumerate(stream(shards, Marked(generator, os.getpid(), mark), *rest), 1):
                if done == len(shards):
                    spent.update(cpu_time.between(pickle.loads(mark.read_bytes()), cpu_time.read(os.getpid())))
                yield work

        generating.stream = counted
        generation = replace(generation, pools=(replace(generators, threads=options.threads), scorers))
        generation.run(out, rewards_begun_with(out, generation.options.encoder))
        shards = common.read_jsonl(out / "metrics.jsonl")
        began, ended = min(shard["began"] for shard in shards), (out / "pairs").stat().st_mtime
    tokens = sum(shard["tokens"] for shard in shards)
    return {"tokens": tokens, "seconds": ended - began, "start_up": began - started, "cpu": spent}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="vllm")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="the engine's, on CPUs")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=["bare", "pipeline"], help="run this one, in this process")
    options = parser.parse_args()
    if not PROMPTS.exists():
        sys.exit(f"skipped: there is no {PROMPTS}; set PRIVRAY_TEST_DATA")
    silence_telemetry()
    if options.only:
        print(json.dumps((bare if options.only == "bare" else pipeline)(options)))
        return
    words = [sys.executable, "-m", "benchmarks.synthesis", *sys.argv[1:], "--only"]
    alone = thread_variables(options.threads) | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    raw: dict[str, list[dict[str, Any]]] = {"bare": [], "pipeline": []}
    for _ in range(options.rounds):
        for name, runs in raw.items():
            runs.append(common.run_json([*words, name], os.environ | (alone if name == "bare" else {})))
    rates = {name: [run["tokens"] / run["seconds"] for run in runs] for name, runs in raw.items()}
    by_cpu = {name: [run["tokens"] / sum(run["cpu"].values()) for run in runs] for name, runs in raw.items()}
    table = [
        {
            "run": name,
            "tokens a second": common.spread(rates[name], 1),
            "to the bare engine's": common.spread([a / b for a, b in zip(rates[name], rates["bare"], strict=True)]),
            "by CPU time": common.spread([a / b for a, b in zip(by_cpu[name], by_cpu["bare"], strict=True)]),
            "CPU time": cpu_time.shares(sum((Counter(run["cpu"]) for run in runs), Counter())),
            "start-up, s": common.spread([run["start_up"] for run in runs], 0),
        }
        for name, runs in raw.items()
    ]
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
