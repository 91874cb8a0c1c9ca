"""Networks run the bodies of the four kernels. These tests look at machine addresses and at what Numba compiles."""

import sys

import numpy as np
import pytest

import fastbp as fb
from fastbp import ops
from fastbp.kernels import activations, im2row, matmul, sums
from fastbp.runtime import compiler, runner
from tests.helpers import lowered, training_program

BODIES = {
    im2row.parallel_im2row: im2row.im2row,
    im2row.parallel_col2im: im2row.col2im,
    sums.parallel_channel_sums: sums.column_sums,
    activations.parallel_hadamard: activations.hadamard,
}


def compiled_forms(function):
    return [description for kernel, description, _ in compiler._addresses if kernel is function]


def callees(library):
    """The names of the kernels whose code is linked into this one, at any depth."""
    return {name for inner in library._linking_libraries for name in (inner.name, *callees(inner))}


def is_parallel(compiled):
    """Numba leaves this call where it has turned a loop into work for its threads."""
    return "do_scheduling" in compiled.library.get_llvm_str()


@pytest.fixture
def called():
    """The (kernel, types of its arguments) at each address in the runner's table of calls."""
    general = fb.Conv2d(7, (2, 3), stride=(3, 4), padding=(1, 2), dilation=(1, 2))
    layers = [fb.Conv2d(5, 1), general, fb.Flatten(), fb.Dense(9), fb.Tanh(), fb.Dense(4), fb.Sigmoid()]
    _, _, _, calls, *_ = training_program(layers, (11, 13, 3)).only_segment()._arrays
    by_address = {address: key[:2] for key, address in compiler._addresses.items()}
    return {by_address[runner.CallRow(*row).address] for row in calls.reshape(-1, len(runner.CallRow._fields))}


def test_a_training_step_calls_all_four_bodies(called):
    assert {kernel for kernel, _ in called} >= set(BODIES.values())


def test_the_runner_that_calls_them_is_a_parallel_loop(called):
    compiled = lowered(runner.run_workers, compiled_forms(runner.run_workers)[0], parallel=True)
    assert is_parallel(compiled)
    assert runner.start_worker.__name__ in callees(compiled.library)


def test_a_product_is_compiled_with_the_hadamard_step_inside(called):
    traced = set()
    sys.setprofile(lambda frame, *_: traced.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        for kernel, description in called:
            if kernel is matmul.multiply:
                lowered(kernel, description, parallel=False)
    finally:
        sys.setprofile(None)
    assert (activations.__file__, "times_slope") in traced


@pytest.mark.parametrize("kernel", BODIES, ids=lambda kernel: kernel.__name__)
def test_each_of_the_four_ops_is_a_parallel_loop_over_the_same_body(kernel):
    x = np.ones((2, 4, 4, 3))
    ops.bias_grad(ops.hadamard(ops.col2im(ops.im2row(x, 3), x.shape, 3), x, "relu"))
    compiled = lowered(kernel, compiled_forms(kernel)[0], parallel=True)
    assert is_parallel(compiled)
    assert BODIES[kernel].__name__ in callees(compiled.library)
