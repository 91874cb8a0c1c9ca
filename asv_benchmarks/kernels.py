"""The four kernels, on arrays that fit the cache and on arrays that do not."""

import numpy as np

from fastbp import ops


class FourKernels:
    params = ([(8, 14, 14, 6), (64, 32, 32, 64)], ["float32", "float64"])
    param_names = ("x_shape", "dtype")
    timeout = 300

    def setup(self, shape, dtype):
        self.x, self.z = np.random.default_rng(0).standard_normal((2, *shape), dtype)
        self.rows, self.out = ops.im2row(self.x, 3, padding=1), np.empty_like(self.x)
        for kernel in (self.time_col2im, self.time_bias_grad, self.time_hadamard):  # compiles them
            kernel(shape, dtype)

    def time_im2row(self, shape, dtype):
        ops.im2row(self.x, 3, padding=1, out=self.rows)

    def time_col2im(self, shape, dtype):
        ops.col2im(self.rows, shape, 3, padding=1, out=self.out)

    def time_bias_grad(self, shape, dtype):
        ops.bias_grad(self.x)

    def time_hadamard(self, shape, dtype):
        ops.hadamard(self.x, self.z, "tanh", out=self.out)
