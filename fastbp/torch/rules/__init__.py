"""What each ATen operator is in fastbp's graph. A rule has its operator's signature, and takes and gives `Held`s."""

from fastbp.torch.rules import arithmetic, convolutions, draws, losses, norms, products, reductions, shapes, windows
from fastbp.torch.rules.table import RULES

__all__ = [
    "RULES",
    "arithmetic",
    "convolutions",
    "draws",
    "losses",
    "norms",
    "products",
    "reductions",
    "shapes",
    "windows",
]
