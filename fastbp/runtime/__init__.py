"""Compiles kernels, arranges calls to them in a plan, and runs the plan on all cores."""
