"""Vectors and register tiles for Numba. All of fastbp's LLVM IR is in this package."""
