"""Times models from torchvision and timm under the backend, beside eager PyTorch in float32.

    python -m race.models [train|predict|autocast] [MODEL ...]

`ratio` is eager's time in its faster memory format, over fastbp's in its slower one.
"""

import statistics
import sys

import torch

from asv_benchmarks.torch_models import MODELS, prepare
from race.steps import take_turns

LAYOUTS = torch.contiguous_format, torch.channels_last


def main(use: str = "train", *names: str) -> None:
    ratios = []
    for name in names or MODELS:
        torch.compiler.reset()
        model = MODELS[name]()
        own = [prepare(model, use, "fastbp", layout) for layout in LAYOUTS]
        eager = [prepare(model, "train" if use == "autocast" else use, None, layout) for layout in LAYOUTS]
        seconds = take_turns([*own, *eager], turn_seconds=0.3)
        ours, theirs = max(seconds[call] for call in own), min(seconds[call] for call in eager)
        ratios.append(theirs / ours)
        print(f"{name:20} ms: fastbp {ours * 1e3:.4g}  eager {theirs * 1e3:.4g}  ratio {ratios[-1]:.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
