"""Backpropagation for dense and convolutional networks on the CPU, compiled by Numba."""

import importlib
import sys
from types import ModuleType

from fastbp.layers.activations import ELU, GELU, Activation, LeakyReLU, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from fastbp.layers.dropout import Dropout
from fastbp.layers.linear import Conv1d, Conv2d, ConvTranspose2d, Dense
from fastbp.layers.normalisation import BatchNorm, LayerNorm, Rescale
from fastbp.layers.numpy_layer import NumpyLayer
from fastbp.layers.pooling import AvgPool1d, AvgPool2d, GlobalAvgPool, MaxPool1d, MaxPool2d, Upsample
from fastbp.layers.structure import Concat, Flatten, Reshape, Residual, Sequential
from fastbp.model.parameter import Parameter, noise_like, stop_gradient
from fastbp.network.network import Network, load
from fastbp.runtime.threads import get_num_threads, set_num_threads
from fastbp.support.pickles import unpickled
from fastbp.tools.config import VERSION, show_config
from fastbp.tools.gradient_check import check_gradients
from fastbp.tools.plans import step_plan
from fastbp.tools.profiling import profile
from fastbp.training.history import EarlyStopping, History
from fastbp.training.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Huber
from fastbp.training.optimizers import SGD, Adam, AdamW, RMSprop
from fastbp.training.schedules import CosineLR, OneCycleLR, ReduceLROnPlateau, StepLR
from fastbp.training.tensor_loss import Loss
from fastbp.training.trainer import Trainer

__version__ = VERSION

# Pickles of format 1 name classes by the modules that held them.
for _old, _new in {"geometry": "graph", "gradient_check": "tools", "profiling": "tools"}.items():
    sys.modules[f"fastbp.{_old}"] = sys.modules[f"fastbp.{_new}.{_old}"]

__all__ = [
    "ELU",
    "GELU",
    "MAE",
    "MSE",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Concat",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CosineLR",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Flatten",
    "GlobalAvgPool",
    "History",
    "Huber",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "MaxPool1d",
    "MaxPool2d",
    "Network",
    "NumpyLayer",
    "OneCycleLR",
    "Parameter",
    "RMSprop",
    "ReLU",
    "ReduceLROnPlateau",
    "Rescale",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "StepLR",
    "Tanh",
    "Trainer",
    "Upsample",
    "check_gradients",
    "get_num_threads",
    "load",
    "noise_like",
    "ops",
    "profile",
    "set_num_threads",
    "show_config",
    "step_plan",
    "stop_gradient",
    "unpickled",
]


def __getattr__(name: str) -> ModuleType:
    """These parts load, with their libraries, when they are first used."""
    if name not in ("mpi", "onnx", "ops", "sklearn", "torch"):
        raise AttributeError(f"module 'fastbp' has no attribute {name!r}")
    return importlib.import_module(f"fastbp.{name}")
