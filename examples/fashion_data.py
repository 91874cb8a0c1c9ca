"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) from Debian's dataset-fashion-mnist, or another folder."""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def read_idx(name):
    """An IDX file of bytes: two zeros, the type, the number of axes, their big-endian sizes, then the data."""
    if not (FOLDER / name).exists():
        raise SystemExit(f"{FOLDER / name} is missing: apt install dataset-fashion-mnist, or set FASHION_MNIST")
    content = gzip.decompress((FOLDER / name).read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load():
    """(images, labels) for training and for testing. The images are uint8, of (n, 28, 28, 1)."""
    return [
        (read_idx(f"{part}-images-idx3-ubyte.gz")[..., None], read_idx(f"{part}-labels-idx1-ubyte.gz"))
        for part in ("train", "t10k")
    ]
