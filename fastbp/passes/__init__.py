"""Turns operations on tensors into kernel calls in a plan. Every choice here follows from shapes alone."""
