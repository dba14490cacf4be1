"""Rehearse a two-layer model through the whole loop in every way, and print the figures as JSON for the tests."""

import gc
import json
import sys
import traceback

from benchmarks.rehearsal.runs import Case, rehearse


def main() -> None:
    # Each case collects garbage several times, and would walk through all of torch.
    gc.freeze()
    found = {}
    for name, case in json.loads(sys.argv[1]).items():
        try:
            found[name] = rehearse(Case("two-layer", **{"batch_size": 16, "scale": 0.1, "whole": True} | case))
        except Exception:
            found[name] = {"error": traceback.format_exc()}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
