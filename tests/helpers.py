import ctypes
import io
import mmap
import os
import pickle
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import fastbp as fb
from fastbp.runtime import compiler, pipeline

ROOT = Path(__file__).parent.parent
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or sets Linux's limits")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no fork, and other permissions")
PAGE_NOACCESS = 1
TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-10}


def assert_close(actual, truth, tolerance=None, floor=0.0):
    """Norm of the difference over norm of the truth. `floor` stands in for a truth that is 0 in exact arithmetic."""
    actual, truth = np.asarray(actual), np.asarray(truth, np.float64)
    assert actual.shape == truth.shape
    error = np.linalg.norm((actual - truth).ravel())
    assert error <= (tolerance or TOLERANCE[actual.dtype]) * max(np.linalg.norm(truth.ravel()), floor)


def assert_all_close(results, truths, tolerance=1e-9):
    assert results.keys() == truths.keys()
    for name, result in results.items():
        assert_close(result, truths[name], tolerance, floor=1e-3)


def assert_same_state(first, second):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


@contextmanager
def guarded(shape, dtype):
    """An output full of NaN between two zones that must not be written."""
    memory = np.full(int(np.prod(shape)) + 256, 12345, dtype)
    out = memory[128:-128].reshape(shape)
    out[...] = np.nan
    yield out
    assert (memory[:128] == 12345).all()
    assert (memory[-128:] == 12345).all()


def at_page_end(array):
    """A copy that ends where unreadable memory begins, so that reading past it crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    last_page = ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "posix":
        assert ctypes.CDLL(None).mprotect(*last_page, 0) == 0
    else:
        assert ctypes.windll.kernel32.VirtualProtect(*last_page, PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def own_names_in_pickle(value):
    """The classes and functions of fastbp that loading it would look up."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("fastbp")}


def program_of(trainer, x, y):
    return fb.step_plan(trainer, x, y).program


def parts_of(net, batch):
    return net.engine.sizing(net.engine.model, batch).parts


def training_program(layers, input_shape, batch=6):
    net = fb.Network(layers, input_shape)
    trainer = fb.Trainer(net, fb.MSE(), fb.SGD())
    return program_of(trainer, np.zeros((batch, *net.input_shape)), np.zeros((batch, *net.output_shape)))


def planned(program):
    """The (layer, pass, algorithm, kernel body) of everything in a plan."""
    return {(*call.label, body) for _, call in program.calls() for body in call.bodies}


def kernels_of(layers, input_shape, batch=6):
    return planned(training_program(layers, input_shape, batch))


def run_page(page):
    """Runs the Python blocks of a page of the manual, as one script."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": __name__})


def run_python(code, timeout=300, **environment):
    """Runs a script in a new process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        cwd=ROOT,
        env={**os.environ, "PYTHONUTF8": "1", **environment},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def lowered(kernel, description, parallel=False):
    """Numba's result for a kernel, before it becomes machine code."""
    options = {**compiler.OPTIONS, "parallel": parallel}
    return pipeline.lowered(getattr(kernel, "py_func", kernel), compiler.numba_types(description), options)
