"""The seam at which `fastbp.mpi` makes several processes act as one."""

import os
from typing import Any

import numpy as np

from fastbp.network import files


class Processes:
    """By default, this process is alone."""

    def write_file(
        self, path: str | os.PathLike[str], description: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> None:
        files.write(path, description, arrays)

    def shared_steps(self, net: Any, objective: Any, optimizer: Any) -> Any:
        """Training steps in which all take part, or None."""
        return None


_current = [Processes()]


def current() -> Processes:
    return _current[0]


def join(processes: Processes) -> None:
    _current[0] = processes
