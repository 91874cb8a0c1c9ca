"""Times every other interface beside its peers.

    python -m race.interfaces [INTERFACE ...] [--only TEXT]

Each interface gets a process. The contestants take turns, and a figure is the median over the rounds.
"""

import argparse
import multiprocessing
import statistics
from collections import defaultdict

from race.steps import take_turns  # first, for it sets up the environment

# isort: split
from asv_benchmarks.cases import INTERFACES
from race.rivals import rivals


def race(interface, only):
    ratios = defaultdict(dict)
    for name, case in INTERFACES[interface].items():
        if only in name:
            ours, peers = case.prepare(), rivals(case)
            seconds = take_turns([ours, *(call for calls in peers.values() for call in calls)])
            cells = [f"fastbp {seconds[ours] * 1e3:.4g}"]
            for peer, calls in peers.items():
                best = min(seconds[call] for call in calls)
                ratios[peer][name] = best / seconds[ours]
                cells.append(f"{peer} {best * 1e3:.4g} ({ratios[peer][name]:.2f}x)")
            print(f"  {name:40} ms:", "  ".join(cells), flush=True)
    for peer, own in ratios.items():
        mean, worst = statistics.geometric_mean(own.values()), min(own, key=own.get)
        print(f"{interface}: geometric mean {mean:.2f}x {peer}; worst {own[worst]:.2f}x ({worst})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("interfaces", nargs="*", help=", ".join(INTERFACES))
    parser.add_argument("--only", default="", help="the cases with this in their name")
    options = parser.parse_args()
    for interface in options.interfaces or INTERFACES:
        process = multiprocessing.get_context("spawn").Process(target=race, args=(interface, options.only))
        process.start()
        process.join()
