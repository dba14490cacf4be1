"""`privray align` on some real pairs and on ten times as many: time should grow in step, and memory not at all.

The model is a narrow random Llama, so that anything which grows with the data is not hidden behind it.
"""

import random
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import common
from privray.models.source import find_model
from privray.models.tokenizing import load_tokenizer


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=160, help="the smaller size, a multiple of 16")
    options = parser.parse_args()
    pairs = common.real_pairs("hh_*")
    random.Random(0).shuffle(pairs)
    raw = {}
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), load_tokenizer(find_model(common.SMALL_MODEL))
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "m")
        tokenizer.save_pretrained(folder / "m")
        for count in (options.pairs, 10 * options.pairs):
            data = common.write_jsonl(folder / "pairs.jsonl", (common.as_row(*pair) for pair in pairs[:count]))
            out = folder / f"run-{count}"
            flags = ["--model", folder / "m", "--epsilon", 1, "--batch-size", 16, "--validation-pairs", 0]
            flags.append("--no-drop-quoting-rows")
            whole = common.measure(folder / f"home-{count}", "align", data, "--out", out, *flags)
            raw[count] = {"trainer": common.trainer_figures(out, 16), "command": whole}
    table = [
        {"pairs": count}
        | {f"{part} seconds": f"{figures['seconds']:.1f}" for part, figures in run.items()}
        | {f"{part} peak GiB": f"{figures['peak_memory_bytes'] / 2**30:.2f}" for part, figures in run.items()}
        for count, run in raw.items()
    ]
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
