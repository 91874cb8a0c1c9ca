"""Rounds the lines of a matrix to 16-bit integers, each line with a scale of its own.

A line's scale gives it a Euclidean length of at most √2³¹, so by Cauchy and Schwarz no sum of products of two lines can
overflow. That length is bounded by √(largest·Σ|x|), which needs no squares, and so holds for numbers of any size.

Terms k and k + lanes share a word, so that both come from whole vectors. A line is *wide* if one scale cannot serve it:
its numbers are not finite, or `coarseness.py` finds that those which matter would be lost.
"""

from typing import NamedTuple

from fastbp.kernels.coarseness import Copied, shortfall_along
from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import at_least, at_most, lane_max, lane_sum, larger_magnitude, sqrt, where
from fastbp.simd.memory import lanes, load, load_like, offset_of, one_line, prefetch, splat, store, zeros
from fastbp.simd.pairs import paired
from fastbp.simd.values import TileShape

LENGTH, LARGEST = 46_000, 32_700  # of a line and of its integers, with room for their rounding
SAFE_RANGE = 1e30  # beyond it, or below its inverse, the scales would leave float32's range
WIDE = -1.0  # in place of a line's unit
MOST_TERMS = 512  # under one scale. The error grows as their square root
COPY_STRIDE = MOST_TERMS + 16  # no power of two
COPIED = 16 * COPY_STRIDE  # numbers that a first pass leaves in the cache for the second, padded with zeros
COPY_ROOM = COPIED + 2 * 16  # with two vectors after them
AHEAD = 16


class Lines(NamedTuple):
    """Term k of a line lies at data + offset_of(terms, k), for k from `top` to `bottom`."""

    data: Pointer
    terms: Pointer
    top: Index
    bottom: Index


class Survey(NamedTuple):
    largest: Vector
    total: Vector  # of the magnitudes


@formula
def no_survey(shape: TileShape, like: Pointer) -> Survey:
    return Survey(*[zeros(shape, like)] * 2)


@formula
def surveyed(survey: Survey, terms: Vector) -> Survey:
    largest = larger_magnitude(survey.largest, abs(terms))
    return Survey(largest, survey.total + abs(terms))


@formula
def scale_for(survey: Survey) -> Vector:
    largest = at_least(survey.largest, 1 / SAFE_RANGE)
    return at_most(LENGTH / (sqrt(largest) * sqrt(survey.total)), LARGEST / largest)


@formula
def unit_for(survey: Survey, coarseness: Vector) -> Vector:
    """What 1 stands for in a line. It is `WIDE` if the line is out of range, or `coarseness` is positive."""
    is_in_range = (survey.total < SAFE_RANGE) & (survey.largest > 1 / SAFE_RANGE)
    return where((is_in_range & (coarseness <= 0)) | (survey.total == 0), 1 / scale_for(survey), WIDE)


@kernel
def words_for(terms: int, like: Pointer) -> int:
    return -(-terms // (2 * lanes(like))) * lanes(like)


@kernel
def round_along(
    lines: Lines, starts: Pointer, count: int, emphasis: Pointer, copy: Pointer, words: Pointer, stride: int
) -> Vector:
    """For up to a vector's count of A's rows, which begin at `starts` and are contiguous, a cache line at a time.

    Word w of row i goes to words[i·stride + w]. Returns their units.
    """
    shape, step, terms = one_line(copy), lanes(copy), lines.bottom - lines.top
    length = words_for(terms, copy)
    largest, total = copy + COPIED, copy + (COPIED + step)
    for i in range(count):
        survey, own = no_survey(shape, copy), copy + i * COPY_STRIDE
        for k in range(0, terms, shape.width):
            source = lines.data + offset_of(lines.terms, lines.top + k)
            prefetch(source + starts[i + 2])
            vectors = load_like(survey.total, source + starts[i], terms - k)
            store(own + k, vectors)
            survey = surveyed(survey, vectors)
        store(own + -(-terms // shape.width) * shape.width, zeros(shape, copy))
        largest[i], total[i] = lane_max(survey.largest), lane_sum(survey.total)
    whole = Survey(load(largest), load(total))
    scales, shortfalls = largest, total  # in the same places
    store(scales, scale_for(whole))
    for i in range(count):
        own, scale = copy + i * COPY_STRIDE, splat(scales[i], copy)
        for word in range(0, length, step):
            store(words + (i * stride + word), paired(load(own + 2 * word), load(own + (2 * word + step)), scale))
        shortfalls[i] = shortfall_along(own, 2 * length, scale, emphasis)
    return unit_for(whole, load(shortfalls))


@kernel
def round_across(
    shape: TileShape, lines: Lines, count: int, copy: Pointer, words: Pointer, stride: int
) -> tuple[Survey, Copied]:
    """For `count` lines that lie side by side, up to a row of this shape.

    Word w of line j goes to words[w·stride + j]. Returns what it takes to judge them.
    """
    step, terms, survey = lanes(copy), lines.bottom - lines.top, no_survey(shape, copy)
    length = words_for(terms, copy)
    for k in range(terms):
        prefetch(lines.data + offset_of(lines.terms, min(lines.top + k + AHEAD, lines.bottom - 1)))
        vectors = load_like(survey.total, lines.data + offset_of(lines.terms, lines.top + k), count)
        store(copy + k * shape.width, vectors)
        survey = surveyed(survey, vectors)
    for k in range(terms, 2 * length):
        store(copy + k * shape.width, zeros(shape, copy))
    scale = scale_for(survey)
    for word in range(length):
        low = copy + (word + word // step * step) * shape.width
        store(words + word * stride, paired(load_like(scale, low), load_like(scale, low + step * shape.width), scale))
    return survey, Copied(shape, copy, terms, scale)
