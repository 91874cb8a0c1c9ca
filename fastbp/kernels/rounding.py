"""Rounds the lines of a matrix to 16-bit integers, each line with a scale of its own.

A line's scale gives it a Euclidean length of at most √2³¹, so by Cauchy and Schwarz no sum of products of two lines can
overflow. That length is bounded by √(largest·Σ|x|), which needs no squares, and so holds for numbers of any size.

Terms k and k + lanes share a word, so that both come from whole vectors. A line is *wide* if one scale cannot serve it:
its numbers are not finite, or they fall into huge and tiny ones with almost none between, as beside a fill value.
"""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import at_least, at_most, lane_max, lane_sum, larger_magnitude, sqrt, where
from fastbp.simd.memory import lanes, load, load_like, offset_of, one_line, prefetch, splat, store, zeros
from fastbp.simd.pairs import both_halves, count_below, no_counts, paired
from fastbp.simd.values import TileShape

LENGTH, LARGEST = 46_000, 32_700  # of a line and of its integers, with room for their rounding
TINY, MIDDLING = 256, 2048
MOST_TINY = 32  # for each middling integer. After a ReLU and a batch norm, half of δ is tiny, and no harm comes of it
SAFE_RANGE = 1e30  # beyond it, or below its inverse, the scales would leave float32's range
WIDE = -1.0  # in place of a line's unit
MOST_TERMS = 512  # under one scale. The error grows as their square root
COPY_STRIDE = MOST_TERMS + 16  # no power of two
COPIED = 16 * COPY_STRIDE  # numbers that a first pass leaves in the cache for the second, padded with zeros
COPY_ROOM = COPIED + 3 * 16  # with three vectors after them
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
    zeros: Vector


@formula
def no_survey(shape: TileShape, like: Pointer) -> Survey:
    return Survey(*[zeros(shape, like)] * 3)


@formula
def surveyed(survey: Survey, terms: Vector) -> Survey:
    largest = larger_magnitude(survey.largest, abs(terms))
    return Survey(largest, survey.total + abs(terms), survey.zeros + (terms == 0).astype(terms.dtype))


@formula
def scale_for(survey: Survey) -> Vector:
    largest = at_least(survey.largest, 1 / SAFE_RANGE)
    return at_most(LENGTH / (sqrt(largest) * sqrt(survey.total)), LARGEST / largest)


@formula
def unit_for(survey: Survey, scale: Vector, tiny: Vector, small: Vector) -> Vector:
    """What 1 stands for in a line, or `WIDE`. The counts are of its integers under `TINY` and under `MIDDLING`."""
    is_in_range = (survey.total < SAFE_RANGE) & ((survey.largest > 1 / SAFE_RANGE) | (survey.largest == 0))
    return where(is_in_range & (tiny - survey.zeros <= (small - tiny) * MOST_TINY), 1 / scale, WIDE)


@kernel
def words_for(terms: int, like: Pointer) -> int:
    return -(-terms // (2 * lanes(like))) * lanes(like)


@kernel
def round_along(lines: Lines, starts: Pointer, count: int, copy: Pointer, words: Pointer, stride: int) -> Vector:
    """For up to a vector's count of lines, which begin at `starts` and are contiguous, a cache line at a time.

    Word w of line i goes to words[i·stride + w]. Returns their units.
    """
    shape, step, terms = one_line(copy), lanes(copy), lines.bottom - lines.top
    length = words_for(terms, copy)
    largest, total, zero_count = copy + COPIED, copy + (COPIED + step), copy + (COPIED + 2 * step)
    for i in range(count):
        survey, own = no_survey(shape, copy), copy + i * COPY_STRIDE
        for k in range(0, terms, shape.width):
            source = lines.data + offset_of(lines.terms, lines.top + k)
            prefetch(source + starts[i + 2])
            vectors = load_like(survey.total, source + starts[i], terms - k)
            store(own + k, vectors)
            survey = surveyed(survey, vectors)
        surveyed_terms = -(-terms // shape.width) * shape.width
        store(own + surveyed_terms, zeros(shape, copy))
        largest[i], total[i] = lane_max(survey.largest), lane_sum(survey.total)
        zero_count[i] = lane_sum(survey.zeros) + (2 * length - surveyed_terms)
    whole = Survey(load(largest), load(total), load(zero_count))
    scales, tiny_counts, small_counts = largest, total, zero_count  # in the same places
    store(scales, scale_for(whole))
    for i in range(count):
        own, scale = copy + i * COPY_STRIDE, splat(scales[i], copy)
        tiny = small = no_counts(scale)
        for word in range(0, length, step):
            pair = paired(load(own + 2 * word), load(own + (2 * word + step)), scale)
            tiny, small = count_below(tiny, pair, TINY), count_below(small, pair, MIDDLING)
            store(words + (i * stride + word), pair)
        tiny_counts[i], small_counts[i] = lane_sum(both_halves(tiny)), lane_sum(both_halves(small))
    return unit_for(whole, load(scales), load(tiny_counts), load(small_counts))


@kernel
def round_across(shape: TileShape, lines: Lines, count: int, copy: Pointer, words: Pointer, stride: int) -> Vector:
    """For `count` lines that lie side by side, up to a row of this shape.

    Word w of line j goes to words[w·stride + j]. Returns their units.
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
        survey = surveyed(survey, zeros(shape, copy))
    scale = scale_for(survey)
    tiny = small = no_counts(scale)
    for word in range(length):
        low = copy + (word + word // step * step) * shape.width
        pair = paired(load_like(scale, low), load_like(scale, low + step * shape.width), scale)
        tiny, small = count_below(tiny, pair, TINY), count_below(small, pair, MIDDLING)
        store(words + word * stride, pair)
    return unit_for(survey, scale, both_halves(tiny), both_halves(small))
