"""Backpropagation for dense and convolutional networks on the CPU, compiled by Numba."""

import importlib
import sys
from types import ModuleType

from fastbp.layers.activations import (
    ELU,
    GELU,
    SELU,
    Activation,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from fastbp.layers.embedding import Embedding
from fastbp.layers.linear import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Dense
from fastbp.layers.normalisation import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, Rescale, RMSNorm, Scale
from fastbp.layers.numpy_layer import NumpyLayer
from fastbp.layers.pooling import (
    AdaptiveAvgPool,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Resize,
    Upsample,
)
from fastbp.layers.randomness import ChannelDropout, Dropout, DropPath, RandomCrop, RandomFlip
from fastbp.layers.structure import Concat, Flatten, Reshape, Residual, Sequential
from fastbp.model.parameter import Parameter, noise_like, stop_gradient
from fastbp.network.network import Network, load
from fastbp.runtime.threads import get_num_threads, set_num_threads
from fastbp.support.pickles import unpickled
from fastbp.tools.config import VERSION, show_config
from fastbp.tools.gradient_check import check_gradients
from fastbp.tools.plans import step_plan
from fastbp.tools.profiling import profile
from fastbp.training.graph_losses import Dice, Focal
from fastbp.training.history import EarlyStopping, History
from fastbp.training.loss_sum import LossSum
from fastbp.training.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Huber
from fastbp.training.optimizers import SGD, Adam, AdamW, RMSprop
from fastbp.training.schedules import CosineLR, OneCycleLR, ReduceLROnPlateau, StepLR
from fastbp.training.tensor_loss import Loss
from fastbp.training.trainer import Trainer

__version__ = VERSION

# Pickles of format 1 name classes by the modules that held them.
for _old, _new in {
    "geometry": "graph.geometry",
    "gradient_check": "tools.gradient_check",
    "layers.dropout": "layers.randomness",
    "profiling": "tools.profiling",
}.items():
    sys.modules[f"fastbp.{_old}"] = sys.modules[f"fastbp.{_new}"]

__all__ = [
    "ELU",
    "GELU",
    "MAE",
    "MSE",
    "SELU",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ChannelDropout",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineLR",
    "CrossEntropy",
    "Dense",
    "Dice",
    "DropPath",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "Focal",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "History",
    "Huber",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "LogSoftmax",
    "Loss",
    "LossSum",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "Network",
    "NumpyLayer",
    "OneCycleLR",
    "PReLU",
    "Parameter",
    "RMSNorm",
    "RMSprop",
    "RandomCrop",
    "RandomFlip",
    "ReLU",
    "ReLU6",
    "ReduceLROnPlateau",
    "Rescale",
    "Reshape",
    "Residual",
    "Resize",
    "Scale",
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
