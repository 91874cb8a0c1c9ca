"""Backpropagation for dense and convolutional networks on the CPU, compiled by Numba."""

import importlib
from types import ModuleType

from fastbp import ops
from fastbp.config import VERSION, show_config
from fastbp.gradient_check import check_gradients
from fastbp.layers.activations import ELU, GELU, Activation, LeakyReLU, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from fastbp.layers.dropout import Dropout
from fastbp.layers.linear import Conv1d, Conv2d, ConvTranspose2d, Dense
from fastbp.layers.normalisation import BatchNorm, LayerNorm, Rescale
from fastbp.layers.numpy_layer import NumpyLayer
from fastbp.layers.pooling import AvgPool1d, AvgPool2d, GlobalAvgPool, MaxPool1d, MaxPool2d, Upsample
from fastbp.layers.structure import Concat, Flatten, Reshape, Residual
from fastbp.network import Network, load
from fastbp.profiling import profile
from fastbp.runtime.threads import get_num_threads, set_num_threads
from fastbp.training.history import EarlyStopping, History
from fastbp.training.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Huber
from fastbp.training.optimizers import SGD, Adam, AdamW, RMSprop
from fastbp.training.schedules import CosineLR, OneCycleLR, ReduceLROnPlateau, StepLR
from fastbp.training.trainer import Trainer

__version__ = VERSION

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
    "MaxPool1d",
    "MaxPool2d",
    "Network",
    "NumpyLayer",
    "OneCycleLR",
    "RMSprop",
    "ReLU",
    "ReduceLROnPlateau",
    "Rescale",
    "Reshape",
    "Residual",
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
    "ops",
    "profile",
    "set_num_threads",
    "show_config",
]


def __getattr__(name: str) -> ModuleType:
    """The optional parts load, with their libraries, when they are first used."""
    if name not in ("mpi", "onnx", "sklearn", "torch"):
        raise AttributeError(f"module 'fastbp' has no attribute {name!r}")
    return importlib.import_module(f"fastbp.{name}")
