"""A step of PrivDPO, DP-SGD and TRL on pretend H100s. Counts are the first worker's, and seconds are modelled."""

import json

from benchmarks import common
from benchmarks.rehearsal.runs import Case, rehearse


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("cases", nargs="+", type=json.loads, help='as in {"size": "8b", "method": "dp-sgd"}')
    options, rows, raw = parser.parse_args(), [], []
    for case in options.cases:
        raw.append(found := rehearse(Case(**case)))
        rows.append(
            {
                "Case": " ".join(f"{name}={value}" for name, value in case.items()),
                "Modelled s": f"{found['seconds']:.2f}",
                "Passes": found["passes"],
                "Kernels": f"{found['kernels']:,}",
                "Syncs": f"{found['syncs']:,}",
                "Collectives": f"{found['collectives']:,}",
                "Network GB": f"{found['network_bytes'] / 1e9:.1f}",
                "Peak GiB": f"{found['peak_bytes'] / 2**30:.1f}",
            }
        )
    common.report(rows, raw, options.json)


if __name__ == "__main__":
    main()
