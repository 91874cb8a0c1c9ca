"""A model with weights: its arrays, its programs for `predict`, `forward` and `backward`, and its files."""

from fastbp.network.network import Network

__all__ = ["Network"]
