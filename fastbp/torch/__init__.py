"""fastbp under PyTorch: `torch.compile(model, backend="fastbp")`, and models in and out."""

from fastbp.support.extras import import_extra

import_extra("torch", "torch", "fastbp.torch")

from fastbp.torch.compiled import backend  # noqa: E402
from fastbp.torch.explaining import explain  # noqa: E402
from fastbp.torch.exporting import to_torch  # noqa: E402
from fastbp.torch.importing import from_torch  # noqa: E402

__all__ = ["backend", "explain", "from_torch", "to_torch"]
