"""Random flips and crops move an input's pixels but not the targets, so they cannot serve an output for each pixel."""

from collections.abc import Sequence

from fastbp.graph.ops.randomness import Jitter
from fastbp.graph.values import Graph, Value, product


def refuse_moved_pixels(graph: Graph, outputs: Sequence[Value]) -> None:
    """An output is for each pixel if it has positions all the way from such a layer, or ends with that layer's."""
    jitters = [node for node in graph.nodes if isinstance(node.op, Jitter) and (node.op.flips or node.op.reach)]
    for jitter in jitters:
        moved = jitter.outputs[0]
        reached, with_positions = {moved}, {moved}
        for _, inputs, (result, *_), _ in graph.nodes:
            if not reached.isdisjoint(inputs):
                reached.add(result)
            if not with_positions.isdisjoint(inputs) and product(result.shape[:-1]) != 1:
                with_positions.add(result)
        for output in outputs:
            has_its_pixels = moved.shape[:-1] in (output.shape[:-1], output.shape) and len(output.shape) > 1
            if output in with_positions or (output in reached and has_its_pixels):
                raise ValueError(
                    f"layer {jitter.label.layer} moves the pixels but not the targets, and the output {output} is for "
                    "each pixel: flip and crop both, in an iterable of batches"
                )
