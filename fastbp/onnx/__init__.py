"""Networks as ONNX models."""

from fastbp.support.extras import import_extra

import_extra("onnx", "onnx", "fastbp.onnx")

from fastbp.onnx.files import export  # noqa: E402

__all__ = ["export"]
