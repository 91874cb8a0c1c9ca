"""Walks a finished graph, and gives each value a tensor and each node its calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fastbp.data.rows import SPARSE
from fastbp.graph.fusion import is_number
from fastbp.graph.ops.elementwise import ElementwiseOp, Fused, Hadamard
from fastbp.graph.ops.outside import Load, StartSection, Store
from fastbp.graph.ops.shapes import Reduce, Slice, Transpose, View
from fastbp.graph.values import Node, Value, count_readers
from fastbp.kernels import copying, sparse
from fastbp.lowering.epilogues import hadamard
from fastbp.lowering.expressions import add_expression, expression_of
from fastbp.lowering.rules import Request, Results, lower
from fastbp.lowering.sparse import SparseBatch
from fastbp.lowering.strides import Strided
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.plan import FIRST_SAMPLE, Plan
from fastbp.runtime.symbols import Buffer, Tensor, reference

MAY_ALIAS = View, Slice, Transpose, Reduce  # their result may be their input's own memory


class Lowerer:
    def __init__(self, plan: Plan, nodes: Sequence[Node], given: Mapping[Value, Tensor]) -> None:
        self._plan = plan
        self._nodes = nodes
        self._tensors = dict(given)
        self._readers = count_readers(nodes)
        self._sharers: defaultdict[object, list[Value]] = defaultdict(list)  # the values that lie in each buffer

    def run(self) -> None:
        for node in self._nodes:
            self._plan.label = node.label
            for value, tensor in zip(node.outputs, self._lower(node), strict=False):
                if tensor:
                    self._tensors[value] = tensor if tensor.shape == value.shape else tensor.reshape(value.shape)
                    if isinstance(tensor.data.base, Buffer):
                        self._sharers[tensor.data.base].append(value)

    def _lower(self, node: Node) -> Results:
        request = Request(self._plan, node.outputs, [value in self._readers for value in node.outputs])
        match node.op:
            case Fused(members=members):
                return self._elementwise(node, members, request)
            case ElementwiseOp():
                return self._elementwise(node, [node], request)
            case Load() as op:
                return [self._load(op, node.outputs[0])]
            case Store() as op:
                self._store(op, self._tensor(node.inputs[0]))
                return []
            case StartSection(name=name):
                self._plan.section(name)
                return []
        return lower(node.op, request, *map(self._tensor, node.inputs))

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            assert value.constant is not None
            numbers = aligned_zeros(value.size, self._plan.dtype)
            with np.errstate(over="ignore"):  # as in NumPy, what float32 cannot hold is infinite
                numbers[:] = value.constant.ravel()
            self._tensors[value] = Tensor(reference(numbers), value.shape, is_batch=False, constant=numbers)
        return self._tensors[value]

    def _elementwise(self, node: Node, members: list[Node], request: Request) -> Results:
        results = request.new_if_read()
        made = {value: tensor for value, tensor in zip(node.outputs, results, strict=True) if tensor}
        if len(members) == 1 and isinstance(op := members[0].op, Hadamard):
            delta, saved = map(self._tensor, members[0].inputs)
            return [hadamard(self._plan, delta, saved, op.slope, *made.values())]
        arrays = [value for value in dict.fromkeys(node.inputs) if not is_number(value)]
        used = {*made, *(value for member in members for value in member.inputs)}
        expression, numbers = expression_of(members, arrays, list(made), used)
        operands = [Strided.over(self._tensor(value), request.shape) for value in arrays]
        targets = [Strided.over(tensor, request.shape) for tensor in made.values()]
        add_expression(self._plan, expression, request.shape, operands, numbers, targets)
        return results

    def _is_read_in_a_later_section(self, value: Value) -> bool:
        aliases, made_at, section = {value}, 0, 0
        for op, inputs, outputs, _ in self._nodes:
            section += isinstance(op, StartSection)
            made_at = section if value in outputs else made_at
            if not aliases.isdisjoint(inputs):
                if section > made_at:
                    return True
                aliases.update(outputs if isinstance(op, MAY_ALIAS) else ())
        return False

    def _load(self, op: Load, value: Value) -> Tensor:
        """Shuffles and converts each step's rows into the workspace, unless they can stay where they are."""
        plan, dtype = self._plan, value.kind.dtype(self._plan.dtype)
        if op.may_borrow and op.source_type in (None, dtype.str) and not self._is_read_in_a_later_section(value):
            return Tensor(plan.external(op.name, dtype) + FIRST_SAMPLE * value.size, value.shape)
        order = plan.external(f"{op.name} order", np.int64)
        if op.source_type == SPARSE:
            starts, columns = (plan.external(f"{op.name} {array}", np.int64) for array in ("starts", "columns"))
            rows = sparse.SparseRows(starts, columns, plan.external(op.name), order, FIRST_SAMPLE)
            return SparseBatch(rows.values, value.shape, rows=rows)
        batch = plan.tensor(value.shape, dtype)
        block = plan.rows(1, batch.size)
        source = plan.external(op.name, op.source_type or dtype)
        first = FIRST_SAMPLE + block.sample + block.first
        block.call(copying.gather, source, order, first, block.of(batch), block.count, batch.size)
        return batch

    def _store(self, op: Store, x: Tensor) -> None:
        """What nothing else reads is made in its target in the first place."""
        buffer = x.data.base
        can_move = x.data.dtype == op.target.dtype and not op.awaits_checks
        if isinstance(buffer, Buffer) and can_move and all(self._readers[each] == 1 for each in self._sharers[buffer]):
            buffer.home = op.target
            return
        block = self._plan.elements(x)
        target = Tensor(op.target, x.shape, x.is_batch)
        block.call(copying.copy, block.of(x), block.of(target), block.count, awaits_checks=op.awaits_checks)
