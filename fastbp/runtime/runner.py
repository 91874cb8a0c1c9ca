"""Walks a plan's tables in compiled code, so that Python is not involved between kernels or between steps.

The work of a phase is split into a fixed number of parts, and a phase starts when all parts of the one before
are done. Workers claim parts, their own first. Results depend on the parts alone, never on which threads turn
up: one worker can do them all, and two may trade theirs halfway.
"""

from typing import Any, NamedTuple

from numba import njit, prange

from fastbp.runtime import trading
from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.fetching import LIST_WORDS, list_errand
from fastbp.runtime.jobs import MAX_WORDS, Job, share
from fastbp.runtime.symbols import (
    BATCH,
    COUNT,
    ERRANDS,
    FIRST_SAMPLE,
    FRAME,
    NEXT_SPAN,
    PART,
    RESUMED,
    SPAN,
    START,
    STEP,
    WORKSPACE,
)
from fastbp.runtime.trading import ALL_CALLS, Market, Place
from fastbp.runtime.waiting import wait_a_moment
from fastbp.simd.bridge import Index, Pointer, formula
from fastbp.simd.memory import address_of, is_null, local
from fastbp.simd.system import (
    FLUSH_TO_ZERO,
    atomic_add,
    atomic_load,
    atomic_replace,
    call_address,
    clock,
    float_mode,
    set_float_mode,
)

PATIENCE = 200  # spins before a waiting worker looks for parts that nobody has claimed

# A run has a *frame* of words to itself: a `Job`; a `Run` and the `Tables`, the arguments of `work`; the words
# that the workers share, each in a cache line of its own; a line for each part, with its claim and a worker's stall;
# then the run's inputs.
LINE = trading.STRIDE
FINISHED, FAULT, CLAIMS = 2 * LINE, 3 * LINE, 4 * LINE
STALLS = CLAIMS + 1


class LoopRow(NamedTuple):
    """Shares items among up to `parts` parts in multiples of `grain`; each makes the calls for `chunk` at a time."""

    fixed_items: int
    sample_items: int  # that each sample of the batch adds
    grain: int
    chunk: int
    first_part: int
    parts: int
    first_call: int
    stop_call: int


class CallRow(NamedTuple):
    """A kernel and its arguments: constant words, to which the terms add multiples of variables."""

    address: int
    first_word: int
    stop_word: int
    first_term: int
    stop_term: int
    item_flops: int


class TermRow(NamedTuple):
    word: int
    variable: int
    coefficient: int


class Tables(NamedTuple):
    phase_count: int
    call_count: int
    input_count: int  # the variables from WORKSPACE on
    phases: Pointer  # where each phase's loops start, and where the last one's stop
    checkpoints: Pointer  # of each phase: see `trading.py`
    loops: Pointer
    calls: Pointer
    terms: Pointer
    words: Pointer
    yield_address: Index


class Run(NamedTuple):
    frame: Pointer
    parts: int
    worker: int
    work_address: int
    first_step: int
    steps: int
    ticks: Pointer  # (parts, calls), or null if nobody is timing


RUN = len(Job._fields)
WORKER, WORK_ADDRESS, FIRST_STEP, STEPS, TICKS = range(RUN + 2, RUN + len(Run._fields))
ARGUMENTS = len(Run._fields) + len(Tables._fields)


class Fault(NamedTuple):
    """What a kernel needs to stop the run. No later phase runs after `report_fault`."""

    frame: Pointer
    step: Index
    code: int


def _row(record: Any, table: Pointer, index: Index) -> tuple[Index, ...]:
    width = len(record._fields)
    return record(*(table[index * width + column] for column in range(width)))


@formula
def loop_row(tables: Tables, index: Index) -> Index:
    return _row(LoopRow, tables.loops, index)


@formula
def call_row(tables: Tables, index: Index) -> Index:
    return _row(CallRow, tables.calls, index)


@formula
def term_row(tables: Tables, index: Index) -> Index:
    return _row(TermRow, tables.terms, index)


@kernel
def items_of_part(items: int, grain: int, part: int, parts: int) -> tuple[int, int]:
    """The first and the stop, in whole grains. If there are fewer grains than parts, the last parts get none."""
    grains = -(-items // grain)
    busy_parts = min(parts, grains)
    if not 0 <= part < busy_parts:
        return 0, 0
    first, count = share(grains, part, busy_parts)
    return first * grain, (first + count) * grain


class Desk(NamedTuple):
    """What one worker works with."""

    variables: Pointer
    arguments: Pointer  # room for one call's
    ticks: Pointer
    market: Market


@kernel
def make_call(tables: Tables, index: int, desk: Desk) -> None:
    call, variables, arguments = call_row(tables, index), desk.variables, desk.arguments
    for word in range(call.first_word, call.stop_word):
        arguments[word - call.first_word] = tables.words[word]
    for term_index in range(call.first_term, call.stop_term):
        term = term_row(tables, term_index)
        arguments[term.word] += term.coefficient * variables[term.variable]
    before = 0 if is_null(desk.ticks) else clock()
    call_address(call.address, arguments)
    if not is_null(desk.ticks):
        desk.ticks[variables[PART] * tables.call_count + index] += clock() - before


@kernel
def go_on(tables: Tables, phase: int, place: Place, checkpoint: int, desk: Desk) -> int:
    """Makes a part's calls from this place on. With a checkpoint, it may stop for a trade. Returns the calls made."""
    variables, calls = desk.variables, 0
    variables[PART] = place.part
    for loop_index in range(tables.phases[phase], tables.phases[phase + 1]):
        loop = loop_row(tables, loop_index)
        items = loop.fixed_items + loop.sample_items * variables[BATCH]
        first, stop = items_of_part(items, loop.grain, place.part - loop.first_part, loop.parts)
        for start in range(first, stop, loop.chunk):
            span = min(loop.chunk, stop - start)
            variables[START] = start
            variables[SPAN] = span  # COUNT, rounded up to whole grains
            variables[COUNT] = min(span, items - start)
            variables[NEXT_SPAN] = min(loop.chunk, stop - start - span)
            variables[RESUMED] = start > first
            for index in range(loop.first_call, loop.stop_call):
                calls += 1
                if calls > place.calls:
                    make_call(tables, index, desk)
                    flops = span * call_row(tables, index).item_flops
                    if checkpoint and trading.should_stop(desk.market, flops, checkpoint):
                        return calls
    return ALL_CALLS


@kernel
def run_part(tables: Tables, phase: int, part: int, desk: Desk) -> None:
    """Finishes one part: this one or, if it is the worker's own, perhaps another that it gets in trade."""
    place = Place(part, 0)
    checkpoint = tables.checkpoints[phase] if part == desk.market.own else 0
    if checkpoint:
        trading.open_stall(desk.market)
    while place.calls != ALL_CALLS:
        place = Place(place.part, go_on(tables, phase, place, checkpoint, desk))
        if checkpoint:
            place, checkpoint = trading.trade(desk.market, place), 0


@kernel
def work(run: Run, tables: Tables) -> None:
    """Runs the phases `run.steps` times, or until a kernel has reported a fault."""
    frame, parts = run.frame, run.parts
    variables, errands = local(WORKSPACE + tables.input_count, frame), local(LIST_WORDS, frame)
    market = Market(frame + STALLS, parts, run.worker, tables.yield_address)
    desk = Desk(variables, local(MAX_WORDS, frame), run.ticks, market)
    list_errand(errands, 0, 0, 0, 0)
    variables[FRAME], variables[ERRANDS] = address_of(frame), address_of(errands)
    for index in range(tables.input_count):
        variables[WORKSPACE + index] = frame[CLAIMS + parts * LINE + index]
    mode = float_mode()
    set_float_mode(mode | FLUSH_TO_ZERO)  # denormals would slow some cores a hundredfold
    is_alone = False  # whether the last phase had parts that no other worker came for
    for turn in range(run.steps * tables.phase_count):
        variables[STEP] = run.first_step + turn // tables.phase_count
        variables[FIRST_SAMPLE] = variables[STEP] * variables[BATCH]
        spins = tried = 0
        while atomic_load(frame + FINISHED) < (turn + 1) * parts:
            if tried < parts and (tried == 0 or is_alone or spins >= PATIENCE):
                part = (run.worker + tried) % parts
                claimed = atomic_replace(frame + CLAIMS + part * LINE, turn, turn + 1)
                is_alone, tried = claimed if tried else is_alone, tried + 1
                if claimed:
                    # A part that follows a fault sees it, for the fault came before its phase was finished.
                    if not atomic_load(frame + FAULT):
                        run_part(tables, turn % tables.phase_count, part, desk)
                    atomic_add(frame + FINISHED, 1)
            else:
                spins = wait_a_moment(spins, tables.yield_address)
    set_float_mode(mode)


@kernel
def report_fault(fault: Fault) -> None:
    fault.frame[FAULT + 1], fault.frame[FAULT] = fault.step, fault.code


@njit(parallel=True, nogil=True, **OPTIONS)
def run_workers(job: Job, frame: Pointer) -> None:
    """Calls `work` once for each part, on all cores."""
    for worker in prange(job.first, job.stop):
        start_worker(frame, worker)


@kernel
def start_worker(frame: Pointer, worker: int) -> None:
    """`work` is called by its address, so that it is compiled once for both forms of `run_workers`."""
    arguments = local(ARGUMENTS, frame)
    for word in range(ARGUMENTS):
        arguments[word] = frame[RUN + word]
    arguments[WORKER - RUN] = worker
    call_address(frame[WORK_ADDRESS], arguments)
