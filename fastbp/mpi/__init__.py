"""Data-parallel training: put `fb.mpi.start()` at the top of a script, and run it with `mpiexec`."""

from fastbp.extras import import_extra

import_extra("mpi4py", "mpi4py", "fastbp.mpi")

from fastbp.mpi.training import start  # noqa: E402

__all__ = ["start"]
