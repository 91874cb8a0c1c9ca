"""Which products take 16-bit operands under `precision="mixed"`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastbp.kernels import mixed
from fastbp.kernels.matmul import Depthwise
from fastbp.kernels.rounding import COPY_ROOM, MOST_TERMS
from fastbp.lowering import thresholds
from fastbp.lowering.shares import padded
from fastbp.runtime.plan import Plan
from fastbp.simd.cpu import CPU, PAIRS
from fastbp.simd.values import TileShape


class Call(NamedTuple):
    """The largest sizes of one call's product. A is contiguous along its terms, or else across its rows."""

    rows: int
    columns: int
    depth: int
    is_along: bool = True


def is_on(plan: Plan) -> bool:
    return plan.precision == "mixed" and plan.dtype == np.float32 and PAIRS.speed > 1


@contextmanager
def switched_off(plan: Plan) -> Iterator[None]:
    precision = plan.precision
    plan.precision = "full" if is_on(plan) else precision
    yield
    plan.precision = precision


def most_columns(tile: TileShape) -> int:
    """Whose words stay in the core's cache."""
    return padded(int(thresholds.MIXED_BLOCKS * CPU.block_bytes) // (2 * MOST_TERMS), tile.width)


def pays(plan: Plan, tile: TileShape, call: Call | None) -> bool:
    """Other tiles than the usual ones wait for loads, or lack a register for the products."""
    is_usual = (tile.rows, tile.vectors) == CPU.tiles[0] or (tile.rows >= 6 and tile.vectors >= 2)
    if not (call and call.depth and is_on(plan) and is_usual) or isinstance(tile, Depthwise):
        return False
    terms = call.depth / math.ceil(call.depth / MOST_TERMS)
    products = padded(math.ceil(terms), 2 * tile.lanes) / terms / PAIRS.speed + thresholds.SCALING_COST / terms
    row_cost = thresholds.LEFT_ROUNDING_COST + thresholds.LINE_COST / terms * call.is_along
    rounding = row_cost / min(call.columns, most_columns(tile)) + thresholds.RIGHT_ROUNDING_COST / call.rows
    return products + rounding < thresholds.WORTH_MIXING


def room_for(plan: Plan, tile: TileShape, call: Call) -> mixed.Room:
    columns = min(padded(call.columns, tile.width), most_columns(tile))
    a, b = (plan.scratch(size, np.int32) for size in (mixed.ROWS * mixed.ROW_STRIDE, columns * MOST_TERMS // 2))
    units, emphasis, copy = map(plan.scratch, (columns, MOST_TERMS, COPY_ROOM))
    return mixed.Room(mixed.Order(call.is_along), a, b, units, columns, emphasis, copy)
