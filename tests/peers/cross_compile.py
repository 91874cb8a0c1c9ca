"""`python -m tests.peers.cross_compile TRIPLE CPU FEATURES` prints every kernel's assembly for another machine."""

import sys
import warnings
from unittest import mock

import numba
import numpy as np
import scipy.sparse
from llvmlite import binding as llvm

triple, cpu, features = sys.argv[1:]
numba.njit(lambda: 0)()  # sets Numba up for the host
with (
    mock.patch.object(llvm, "get_process_triple", return_value=triple),
    mock.patch("numba.config.CPU_FEATURES", features),
):
    import fastbp as fb
    from fastbp.sklearn import MLPRegressor

from fastbp.runtime import compiler, footprints  # noqa: E402
from fastbp.tools import profiling  # noqa: E402
from tests.helpers import lowered  # noqa: E402
from tests.networks import LAYERS, NETWORKS  # noqa: E402

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
seen = set()


@numba.cfunc("void(voidptr)")
def do_nothing(words):
    pass


def assemble(function, description, parallel):
    """In place of running it. Each kernel takes its first types."""
    if function not in seen:
        seen.add(function)
        library = lowered(function, description).library
        with mock.patch.object(library, "_finalize_final_module"):  # which would make code for the host
            library.finalize()
        module = llvm.parse_assembly(library.get_llvm_str())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))
    return do_nothing.address


def step(layers, shape, loss=None, optimizer=None, batch=64, precision="full", **options):
    net = fb.Network(layers, shape, precision=precision)
    trainer = fb.Trainer(net, loss or fb.MSE(), optimizer or fb.SGD(), **options)
    x, y = np.zeros((batch, *net.input_shape)), np.full((batch, *net.output_shape), 0.5)
    trainer.fit(x, y, batch_size=batch, sample_weight=np.ones(batch) if loss else None, progress=False)


def takes_and_draws(x):
    h = fb.Dense(4)(x)
    return np.take_along_axis(h, np.array([[1, 0]]), -1) + fb.noise_like(h[:, :2])


with mock.patch.object(compiler, "_load_or_build", assemble), warnings.catch_warnings(action="ignore"):
    fb.set_num_threads(2)
    for layers, shape in [*(([layer], shape) for layer, shape in LAYERS), *NETWORKS.values()]:
        step([fb.Scale(), *layers] if len(layers) == 1 and not layers[0].takes_ids else layers, shape)
    step([fb.Dense(1024), fb.ReLU(), fb.Dense(1024)], 1024, batch=256, precision="mixed")
    step([fb.RandomFlip(), fb.Conv2d(256, 3), fb.Dropout(), fb.GlobalAvgPool()], (18, 18, 256), precision="mixed")
    step(takes_and_draws, 3, fb.CrossEntropy() + fb.MSE(), fb.Adam(), ema=0.9)
    step([fb.Embedding(100_000, 8), fb.BatchNorm()], 3)
    step([fb.BatchNorm()], 3, ema=0.9)
    step([fb.Dense(2)], 3, optimizer=fb.RMSprop())
    profiling._limits(np.dtype(np.float32), 2)
    MLPRegressor(max_iter=1).fit(scipy.sparse.eye(99, format="csr"), np.ones(99))
    images = np.ones((64, 32, 32, 8), np.float32)
    fb.ops.col2im(fb.ops.im2row(images, 3), images.shape, 3)
    fb.ops.bias_grad(fb.ops.hadamard(images, images, "relu"))
print("never called:", sorted(kernel.__name__ for kernel in footprints.FOOTPRINTS.keys() - seen))
