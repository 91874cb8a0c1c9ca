"""Rewrites that make a graph faster and leave its results alone. Each takes nodes and the values that must survive.

A new node takes over the output values of the one that it replaces, so nothing else has to change.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps

import numpy as np

from fastbp.graph.dilation import undilated
from fastbp.graph.geometry import Convolution
from fastbp.graph.ops.elementwise import Activate, Apply, ElementwiseOp, Hadamard
from fastbp.graph.ops.linear import Activated, Convolve, Linear, LinearGradient, MatMul, PooledFilterGradient
from fastbp.graph.ops.norms import NormaliseBatch, NormaliseGroups, ScaleAndShift
from fastbp.graph.ops.outside import StartSection
from fastbp.graph.ops.shapes import Concatenate, Pad, Slice, SumOverBatch, Transpose, View
from fastbp.graph.ops.tables import TableGradient
from fastbp.graph.ops.windows import Adjoint, MaxPool
from fastbp.graph.symbolic import Builder
from fastbp.graph.values import Node, Value, count_readers
from fastbp.kernels.im2row import Window

Rewrite = Callable[[Sequence[Node], Sequence[Value]], list[Node]]


class _Draft:
    """The nodes so far. Each place holds a list, so that one node can give way to several, or to none."""

    def __init__(self, nodes: Sequence[Node], kept: Sequence[Value]) -> None:
        self.kept = kept
        self.places: list[list[Node]] = []
        self._readers = count_readers(nodes, kept)
        self._makers: dict[Value, tuple[Node, list[Node]]] = {}

    def append(self, nodes: list[Node]) -> None:
        self.places.append([])
        self._put(self.places[-1], nodes)

    def replace(self, old: Node, *new: Node) -> None:
        place = self._makers[old.outputs[0]][1]
        self._put(place, [each for node in place for each in (new if node is old else [node])])

    def _put(self, place: list[Node], nodes: list[Node]) -> None:
        place[:] = nodes
        self._makers.update((value, (node, place)) for node in nodes for value in node.outputs)

    def maker(self, value: Value) -> Node | None:
        return self._makers[value][0] if value in self._makers else None

    def private_maker(self, value: Value) -> Node | None:
        """The node whose first output this is, if there is only one reader."""
        node = self.maker(value)
        return node if node and node.outputs[0] is value and self._readers[value] <= 1 else None

    def private_maker_past_views(self, value: Value) -> tuple[Node | None, list[Node]]:
        """As `private_maker`, and the changes of shape on the way back to it."""
        views = []
        while (maker := self.private_maker(value)) and isinstance(maker.op, View):
            views.append(maker)
            value = maker.inputs[0]
        return maker, views


def _rewrite(visit: Callable[[Node, _Draft], list[Node] | None]) -> Rewrite:
    """`visit` returns what takes a node's place, or None to keep it. It may replace earlier nodes too."""

    @wraps(visit)
    def rewrite(nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
        draft = _Draft(nodes, kept)
        for node in nodes:
            replacement = visit(node, draft)
            draft.append([node] if replacement is None else replacement)
        return [node for place in draft.places for node in place]

    return rewrite


@_rewrite
def absorb_transposes(node: Node, draft: _Draft) -> list[Node] | None:
    """x @ Wᵀ reads W where it lies."""
    maker = draft.maker(node.inputs[1]) if node.op == MatMul() else None
    if not maker or maker.op != Transpose((1, 0)):
        return None
    return [node._replace(op=MatMul(is_transposed=True), inputs=(node.inputs[0], *maker.inputs, *node.inputs[2:]))]


@_rewrite
def absorb_padding(node: Node, draft: _Draft) -> list[Node] | None:
    """A convolution pads with zeros at no cost."""
    pad = draft.private_maker(node.inputs[0]) if isinstance(node.op, Convolve) else None
    if not (pad and isinstance(pad.op, Pad) and isinstance(node.op, Convolve) and node.op.sliding.padding):
        return None
    (x, filler), (*widths, channels) = pad.inputs, pad.op.widths
    if filler.constant != 0 or any(channels):
        return None
    pairs = tuple((a + c, b + d) for (a, b), (c, d) in zip(widths, node.op.sliding.padding, strict=True))
    draft.replace(pad)
    return [
        node._replace(
            op=replace(node.op, sliding=replace(node.op.sliding, padding=pairs)), inputs=(x, *node.inputs[1:])
        )
    ]


@_rewrite
def join_halves(node: Node, draft: _Draft) -> list[Node] | None:
    """The gradients of a tensor's two pieces are joined, where each would be padded with zeros and the two added."""
    terms = [draft.private_maker(term) for term in node.inputs] if node.op == Apply("add") else []
    shape, pieces = node.outputs[0].shape if terms else (), []
    for term in terms:
        if term and isinstance(term.op, Adjoint) and isinstance(term.op.forward, Slice) and term.op.shape == shape:
            spans = term.op.forward.spans(shape)
            pieces += [(spans, term)] if term.inputs[0].shape == tuple(map(len, spans)) else []
    for (before, first), (after, second) in itertools.permutations(pieces, 2):
        cut = [axis for axis, size in enumerate(shape) if not before[axis] == after[axis] == range(size)]
        if len(cut) == 1 and [*before[cut[0]], *after[cut[0]]] == [*range(shape[cut[0]])]:
            draft.replace(first)
            draft.replace(second)
            return [node._replace(op=Concatenate(cut[0]), inputs=(first.inputs[0], second.inputs[0]))]
    return None


@_rewrite
def pool_before_relu(pool: Node, draft: _Draft) -> list[Node] | None:
    """The two commute, in value and gradient. This way round, backward needs nothing of the unpooled size."""
    if not isinstance(pool.op, MaxPool):
        return None
    relu, views = draft.private_maker_past_views(pool.inputs[0])
    if not (relu and isinstance(relu.op, Activate) and relu.op.name == "ReLU"):
        return None
    draft.replace(relu)
    if views:
        draft.replace(views[-1], views[-1]._replace(inputs=relu.inputs))
    result, winners = pool.outputs
    maxima = result.like()
    by_products = relu.op.infer(maxima)[1:]
    return [
        pool._replace(inputs=pool.inputs if views else relu.inputs, outputs=(maxima, winners)),
        relu._replace(inputs=(maxima,), outputs=(result, *by_products)),
    ]


@_rewrite
def fold_norms(norm: Node, draft: _Draft) -> list[Node] | None:
    """A batch norm with fixed statistics goes into the weights before it. That pays where constants are folded."""
    if not isinstance(norm.op, NormaliseBatch) or norm.op.uses_batch:
        return None
    product = draft.private_maker(norm.inputs[0])
    if not (product and isinstance(product.op, Linear)) or product.op.is_adjoint:
        return None
    with Builder() as builder:
        builder.label = norm.label
        w, *bias = map(builder.wrap, product.inputs[1:])
        gamma, beta, mean, variance = map(builder.wrap, norm.inputs[1:])
        scale = gamma / np.sqrt(variance + norm.op.eps)
        new_bias = (bias[0] - mean if bias else -mean) * scale + beta
        new_w = w * scale
    draft.replace(product)
    inputs = product.inputs[0], new_w.value, new_bias.value
    return [*builder.nodes, product._replace(inputs=inputs, outputs=norm.outputs[:1])]


@_rewrite
def fuse_activations(node: Node, draft: _Draft) -> list[Node] | None:
    """Those that must save their slopes are costly enough to run faster in a loop of their own."""
    if not (isinstance(node.op, Activate) and node.op.f.saves_output):
        return None
    maker = draft.private_maker(node.inputs[0])
    if not (maker and isinstance(maker.op, Linear | MaxPool | NormaliseBatch | NormaliseGroups)):
        return None
    outputs = node.outputs[0], *maker.outputs[1:]
    draft.replace(maker, maker._replace(op=Activated(maker.op, node.op.f.value), outputs=outputs))
    return []


@_rewrite
def fuse_hadamards(node: Node, draft: _Draft) -> list[Node] | None:
    """δ ⊙ f′ happens as δ leaves the product that makes it, even if it changes its shape on the way."""
    if not isinstance(node.op, Hadamard):
        return None
    delta, saved = node.inputs
    maker, views = draft.private_maker_past_views(delta)
    if not (maker and isinstance(maker.op, LinearGradient)) or maker.op.slope:
        return None
    for view in views:
        draft.replace(view)
    gated = LinearGradient(maker.op.forward, node.op.slope)
    draft.replace(maker, maker._replace(op=gated, inputs=(*maker.inputs, saved)))
    return [node._replace(op=View(saved.shape), inputs=maker.outputs[:1])]


@_rewrite
def keep_masks(node: Node, draft: _Draft) -> list[Node] | None:
    """If a ReLU's result goes to the caller, backward keeps a byte for each element in place of a copy."""
    if not (isinstance(node.op, Hadamard) and node.inputs[1] in draft.kept):
        return None
    maker = draft.maker(node.inputs[1])
    if not (maker and isinstance(maker.op, Activate) and maker.op.f.masked_slope):
        return None
    return [node._replace(op=Hadamard(maker.op.f.masked_slope), inputs=(node.inputs[0], maker.outputs[2]))]


@_rewrite
def join_lookups(node: Node, draft: _Draft) -> list[Node] | None:
    """The gradients of a shared table are added up row by row, and not table by table."""
    terms = [draft.private_maker(term) for term in node.inputs] if node.op == Apply("add") else [None]
    lookups = [term for term in terms if term and isinstance(term.op, TableGradient)]
    if len(lookups) < len(terms):
        return None
    for lookup in lookups:
        draft.replace(lookup)
    return [lookups[-1]._replace(inputs=(*lookups[0].inputs, *lookups[1].inputs), outputs=node.outputs)]


def undilate(pays: Callable[[Convolution, Convolution], bool]) -> Rewrite:
    """Where a plain convolution of rearranged images `pays`, in place of a dilated one."""

    @_rewrite
    def visit(node: Node, draft: _Draft) -> list[Node] | None:
        if not (isinstance(node.op, Convolve) and (plain := undilated(node.op, node.inputs[0].shape))):
            return None
        x, w, *_ = node.inputs
        if not pays(plain.op.geometry(plain.shape, w.shape), node.op.geometry(x.shape, w.shape)):
            return None
        with Builder() as builder:
            builder.label = node.label
            plain.emit(*map(builder.wrap, node.inputs))
        *first, last = builder.nodes
        return [*first, last._replace(outputs=node.outputs)]

    return visit


def use_winners(pays: Callable[[Convolution, Window], bool]) -> Rewrite:
    """Before a max-pool, δ is zero but at the winners. A bias's gradient needs only those, and the filters' may too."""

    @_rewrite
    def visit(node: Node, draft: _Draft) -> list[Node] | None:
        unpool = draft.maker(node.inputs[0]) if isinstance(node.op, SumOverBatch | LinearGradient) else None
        if not (unpool and isinstance(unpool.op, Adjoint) and isinstance(pool := unpool.op.forward, MaxPool)):
            return None
        if max(pool.sliding.dilation) > 1:  # a window may then lie in the padding, and have no winner
            return None
        if not isinstance(node.op, LinearGradient):
            is_by_channel = node.outputs[0].size == unpool.op.shape[-1]
            return [node._replace(inputs=unpool.inputs[:1])] if is_by_channel else None
        (_, x, w, *_), (dx, dw) = node.inputs, node.outputs
        op = PooledFilterGradient(node.op.forward, pool.sliding, unpool.op.shape)
        if not (isinstance(op.forward, Convolve) and pays(op.forward.geometry(x.shape, w.shape), op.pool)):
            return None
        return [Node(op, (*unpool.inputs, x, w), (dw,), node.label), node._replace(outputs=(dx, dw.like()))]

    return visit


@_rewrite
def open_norms(node: Node, draft: _Draft) -> list[Node] | None:
    """A batch norm's scale and shift become element-wise nodes, to join a residual sum or an activation after it."""
    found = []
    for y in dict.fromkeys(node.inputs) if isinstance(node.op, ElementwiseOp) else ():
        if (norm := draft.private_maker(y)) and isinstance(norm.op, NormaliseBatch):
            with Builder() as builder:
                builder.label = norm.label
                x, centre, scale, shift = map(builder.wrap, (norm.inputs[0], *norm.outputs[1:4]))
                (x - centre) * scale + shift
            *first, last = builder.nodes
            draft.replace(norm, norm._replace(outputs=(y.like(), *norm.outputs[1:])))
            found += [*first, last._replace(outputs=(y,))]
    return [*found, node]


def recompute(nodes: Sequence[Node], _: Sequence[Value], pays: Callable[[Node], bool]) -> list[Node]:
    """Backward makes some results again from their input, where that `pays` for the node that would do so.

    It needs a batch norm's input anyway. For an activation such as GELU, the input stands in for the value and slope.
    """
    recipes: dict[Value, Node] = {}
    again: dict[Value, Value] = {}
    found = []
    for node in nodes:
        if isinstance(node.op, StartSection):
            again = {}
        if node.label.direction == "backward":
            for value in node.inputs:
                if value in recipes and value not in again:
                    recipe = recipes[value]
                    again.update((output, output.like()) for output in recipe.outputs)
                    found.append(recipe._replace(outputs=tuple(again[y] for y in recipe.outputs), label=node.label))
            node = node._replace(inputs=tuple(again.get(value, value) for value in node.inputs))
        elif (own := _recipe(node)) and pays(own):
            recipes.update(dict.fromkeys(own.outputs, own))
        found.append(node)
    return found


def _recipe(node: Node) -> Node | None:
    """The node that would make this one's results again: a batch norm's from its input and by-products."""
    if isinstance(node.op, Activate) and not node.op.f.saves_output:
        return node
    op = node.op.op if isinstance(node.op, Activated) else node.op
    if not (isinstance(op, NormaliseBatch) and op.uses_batch):
        return None
    again = Activated(ScaleAndShift(), node.op.f) if isinstance(node.op, Activated) else ScaleAndShift()
    return node._replace(op=again, inputs=(node.inputs[0], *node.outputs[1:4]), outputs=node.outputs[:1])
