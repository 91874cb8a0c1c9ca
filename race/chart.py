"""Draws the README's chart from the race's output: python -m race.steps | python -m race.chart docs/race.svg"""

import re
import sys

from matplotlib import pyplot, rcParams

if __name__ == "__main__":
    print(output := sys.stdin.read(), end="")
    ratios = {name: float(ratio) for name, ratio in re.findall(r"^(\S+) .* ratio (\S+)$", output, re.MULTILINE)}
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fastbp", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="tight")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#3572a5"), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed of a training step, where the fastest of PyTorch, JAX and scikit-learn is 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
