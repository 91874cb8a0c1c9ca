"""Data-parallel training: put `fb.mpi.start()` at the top of a script, and run it with `mpiexec`."""

import multiprocessing
import os
from functools import cache

from fastbp.support.extras import import_extra

import_extra("mpi4py", "mpi4py", "fastbp.mpi")

__all__ = ["start"]

RANK_VARIABLES = ("PMI_", "PMIX_", "OMPI_")  # how the names begin by which a launcher tells a process its rank


@cache
def start() -> None:
    """From now on, the ranks share each batch of every `Trainer`, and rank 0 alone prints and saves.

    A worker of `multiprocessing` is no rank, though it may run the top of the script again. It works by itself.
    """
    if _is_worker():
        _forget_parents_rank()
    else:
        from fastbp.mpi.training import share_training  # this import starts MPI

        share_training()


def _is_worker() -> bool:
    is_importing_script = getattr(multiprocessing.current_process(), "_inheriting", False)  # and has no parent yet
    return is_importing_script or multiprocessing.parent_process() is not None


def _forget_parents_rank() -> None:
    """Otherwise a script that imports `mpi4py.MPI` itself would claim that rank in the worker, and abort."""
    for name in [name for name in os.environ if name.startswith(RANK_VARIABLES)]:
        del os.environ[name]
