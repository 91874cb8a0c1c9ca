"""Networks as data: values and ops, their gradients, and the rewrites that fuse them."""

from fastbp.graph import numpy_calls  # noqa: F401  (it teaches symbolic tensors NumPy's functions)
