"""Data-parallel training: add `fb.mpi.distribute(trainer)` to a script, and start it with `mpiexec`."""

from fastbp.extras import import_extra

import_extra("mpi4py", "mpi4py", "fastbp.mpi")

from fastbp.mpi.training import distribute  # noqa: E402

__all__ = ["distribute"]
