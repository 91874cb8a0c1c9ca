"""A PyTorch module as a network. The module runs once, and its operators on the batch become layers and NumPy."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbp.data.structure import Structure
from fastbp.graph.symbolic import Symbolic, current, symbolic
from fastbp.graph.values import Value
from fastbp.layers.base import Layer
from fastbp.model import functions
from fastbp.model.model import Model
from fastbp.model.nesting import as_list
from fastbp.model.parameter import Parameter
from fastbp.network import Network
from fastbp.torch.held import Held, Unsupported, channels_last, require
from fastbp.torch.memory import Blank
from fastbp.torch.reading import Reader, name_of_operator
from fastbp.torch.rules.table import Weights

BATCH = 2  # batch norm cannot train on one sample
ALWAYS_READ = "zeros", "ones", "full", "detach"  # the first three may be as long as the batch
TRIAL_BATCH, TRIAL_TOLERANCE = 5, 1e-3
SHARED = "two different layers or expressions share its weight"


class _Importer(Reader):
    """PyTorch itself works out whatever follows from weights alone, and those results become the network's weights."""

    keeps_layers = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(BATCH)
        self.problems: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.arrays: dict[int, dict[str, np.ndarray]] = {}  # of each layer, by its id
        self._learned = {id(parameter): parameter for parameter in module.parameters()}
        self._sources: dict[Value, torch.Tensor] = {}  # of the values that stand for weights
        self._parameters: dict[tuple[int, Blank], Parameter] = {}  # by their addresses
        self._layers: dict[int, Layer] = {}  # by the addresses of their arrays

    def held(self, tensor: torch.Tensor) -> Any:
        if self.knows(tensor):
            return super().held(tensor)
        own = tensor[*(slice(None) if stride else slice(1) for stride in tensor.stride())]  # it may be expanded
        array = own.numpy(force=True)
        if id(tensor) in self._learned:
            weight: Symbolic = self._parameters.setdefault((own.data_ptr(), Blank.of(own)), Parameter(array))
        else:
            weight = symbolic(array)
        self._sources[weight.value] = own
        return Held(weight, tuple(tensor.shape), tuple(own.shape), tuple(range(tensor.ndim)))

    def check_sharing(self, initial: Iterable[np.ndarray]) -> None:
        """These are the first values of the `Parameter`s that the network has."""
        used = set(map(id, initial))
        addresses = [address for (address, _), each in self._parameters.items() if id(each.initial) in used]
        if len(set(addresses) - set(self._layers)) < len(addresses):
            raise ValueError(f"cannot convert a parameter, because {SHARED}")

    def _array(self, held: Held, order: Sequence[int]) -> np.ndarray:
        weight = held.tensor
        numbers = weight.initial if isinstance(weight, Parameter) else weight.value.constant
        require(numbers is not None, "its weights are not plain arrays")
        in_memory = numbers.reshape([held.sizes[dim] for dim in held.order])  # type: ignore[union-attr]
        return np.broadcast_to(in_memory.transpose(np.argsort(held.order)), held.shape).transpose(order)

    def apply(self, layer: Layer, x: Symbolic, weights: Weights) -> Symbolic:
        """A layer that has the weights of an earlier one is that layer."""
        arrays = {key: self._array(*given) for key, given in weights.items()}
        sources = [self._sources.get(held.tensor.value) for held, _ in weights.values()]
        addresses = [source.data_ptr() for source in sources if source is not None]
        if earlier := next(filter(None, map(self._layers.get, addresses)), None):
            own = self.arrays[id(earlier)]
            require(earlier == layer and all(np.array_equal(own[key], arrays[key]) for key in arrays), SHARED)
            return earlier(x)
        layer = copy.copy(layer)
        self._layers.update(dict.fromkeys(addresses, layer))
        self.arrays[id(layer)] = arrays
        return layer(x)

    def execute(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten.native_batch_norm.default:  # its statistics must stay as they are
            args = tree_map_only(torch.Tensor, torch.clone, args)
        return operator(*args, **kwargs)

    def read(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        results = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        name = name_of_operator(operator)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not (is_random or any(map(self.knows, tensors)) or name in ALWAYS_READ):
            if any(id(tensor) in self._learned for tensor in tensors):
                self._learned.update((id(tensor), tensor) for tensor in results)
            return
        try:
            super().read(operator, args, kwargs, result)
        except Unsupported as reason:
            self.problems[str(reason)][name.strip("_")] += 1
            for tensor in results:  # to go on, and find the other problems
                is_batch = tensor.shape[:1] == (BATCH,)
                stand_in = current().wrap(Value(tuple(tensor.shape[is_batch:]), is_batch=is_batch))
                self.bind(tensor, Held.of(stand_in, tuple(tensor.shape), tuple(range(tensor.ndim))))

    def output(self, tensor: torch.Tensor) -> Symbolic:
        held = self.final(tensor).whole()
        require(held.batch_dim == 0 and held.sizes[0] == 1, "the first axis of an output is not the batch")
        return held.arranged(channels_last(held.ndim)[1:])

    def complaint(self) -> str:
        lines = []
        for reason, names in self.problems.items():
            counted = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in names.items())
            lines.append(f"{counted}, because {reason}")
        return f"cannot convert {'; '.join(lines)}"


def _first_samples(example_input: Any) -> list[torch.Tensor]:
    examples = example_input if isinstance(example_input, tuple | list) else [example_input]
    if not (examples and all(isinstance(each, torch.Tensor) and each.ndim and len(each) for each in examples)):
        raise ValueError(
            f"from_torch takes a batch as a tensor, or a tuple of them, got {type(example_input).__name__}"
        )
    return [each[:1].detach() for each in examples]


def _in_training(module: torch.nn.Module) -> torch.nn.Module:
    """A copy. Weights that it computes stay as they are, and spectral norm takes no further step."""
    twin = copy.deepcopy(module).train()
    for inner in twin.modules():
        if getattr(inner, "momentum", 0) is None:
            raise ValueError("cannot convert a batch norm whose momentum is None")
        if isinstance(inner, torch.nn.utils.parametrize.ParametrizationList):
            inner.eval()
    return twin


def _check_agreement(net: Network, module: torch.nn.Module, samples: Sequence[torch.Tensor]) -> None:
    """A reading cannot see what Python does with the batch size or with `self.training`, but a trial can."""
    generator = torch.Generator().manual_seed(0)
    batches = [torch.cat([sample] * TRIAL_BATCH) for sample in samples]
    batches = [x + torch.rand(x.shape, generator=generator) if x.is_floating_point() else x for x in batches]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        truths = [y.movedim(min(1, y.ndim - 1), -1) for y in tree_leaves(copy.deepcopy(module).eval()(*batches))]
    arrays = [x.movedim(min(1, x.ndim - 1), -1).numpy() for x in batches]
    results = tree_leaves(net.predict(net.engine.model.input_structure.join(arrays)))
    if [result.shape for result in results] == [truth.shape for truth in truths]:
        pairs = [
            (torch.from_numpy(a).nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0))
            for a, b in zip(results, truths, strict=True)
        ]
        if all((result - truth).norm() <= TRIAL_TOLERANCE * truth.norm() for result, truth in pairs):
            return
    raise ValueError(
        "cannot convert a module that computes something else in evaluation mode, or with another batch size, "
        "apart from its dropout and batch norm"
    )


def from_torch(module: torch.nn.Module, example_input: torch.Tensor | Sequence[torch.Tensor]) -> Network:
    """A network with the module's layers and weights, which takes and gives channels last.

    `example_input` is a batch, or a tuple with one for each argument. The module is read in training mode, so that
    dropout and batch norm carry over. It does not change.
    """
    samples, twin = _first_samples(example_input), _in_training(module)
    batches = [torch.cat([sample] * BATCH) for sample in samples]
    importer = _Importer(twin)

    def function(*inputs: Symbolic) -> Any:
        for batch, x in zip(batches, inputs, strict=True):
            importer.bind(batch, Held.of(x, tuple(batch.shape), channels_last(batch.ndim)))
        functional = [*map(torch._to_functional_tensor, batches)]
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), importer.reading():
            results = twin(*functional)
            if importer.problems:
                raise Unsupported(importer.complaint())
            results = dict(results) if isinstance(results, Mapping) else results
            return tree_map_only(torch.Tensor, importer.output, results)

    shapes = [tuple(batch.shape[dim] for dim in channels_last(batch.ndim)[1:]) for batch in batches]
    structure = Structure.of(example_input, "example_input", tuple | list)
    try:
        reading = functions.read(function, structure, shapes)
    except Unsupported as reason:
        raise ValueError(str(reason)) from None
    importer.check_sharing(reading.initial.values())
    model = Model(as_list(reading.definition) or reading.definition)
    floats = [tensor.dtype for tensor in (*batches, *twin.parameters()) if tensor.is_floating_point()]
    net = Network.blank(model, np.float64 if torch.float64 in floats else np.float32)
    arrays = dict(reading.initial)
    for entry in (entry for entry in model.entries if entry.layer):
        arrays |= {name: importer.arrays[id(entry.layer)][name.rpartition(".")[2]] for name in entry.arrays}
    net.load_state_dict({name: arrays[name] for name in model.weights})
    net.engine.arrays.random_state[0] = int(torch.initial_seed() % 2**62)
    _check_agreement(net, module, samples)
    return net
