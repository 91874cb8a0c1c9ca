"""The kernels on plain arrays, for those who keep their own NumPy network.

A result has the input's float type. Image functions take (N, H, W, C) arrays and (kh, kw, in / groups, out) weights
or, with `channels_first=True`, (N, C, H, W) arrays, (out, in / groups, kh, kw) weights and im2row columns ordered
(C, kh, kw).
"""

from fastbp.ops.linear import conv2d, conv2d_backward, dense, dense_backward
from fastbp.ops.pooling import max_pool2d, max_pool2d_backward
from fastbp.ops.primitives import bias_grad, col2im, hadamard, im2row, im2row_indices

__all__ = [
    "bias_grad",
    "col2im",
    "conv2d",
    "conv2d_backward",
    "dense",
    "dense_backward",
    "hadamard",
    "im2row",
    "im2row_indices",
    "max_pool2d",
    "max_pool2d_backward",
]
