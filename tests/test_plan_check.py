"""The plan checker, which `conftest.py` also runs on every plan of every test."""

import numpy as np
import pytest

import fastbp as fb
from fastbp.runtime import layout, scheduler
from fastbp.runtime.plan import Block
from fastbp.tools.plan_check import BadPlan
from tests.graphs import RandomGraph

MOST = 256  # rows in a batch, and threads


def plan_of(net, batch):
    def blank(shapes):
        if isinstance(shapes, dict):
            return {key: blank(shape) for key, shape in shapes.items()}
        return np.broadcast_to(0.0, (batch, *shapes))

    losses = dict.fromkeys(net.output_shape, fb.MSE()) if isinstance(net.output_shape, dict) else fb.MSE()
    return fb.step_plan(fb.Trainer(net, losses, fb.Adam()), blank(net.input_shape), blank(net.output_shape))


def small(threads):
    return fb.Network([fb.Dense(4), fb.BatchNorm(), fb.ReLU(), fb.Dense(3)], 5, threads=threads)


@pytest.mark.parametrize("threads", [2, 9, 64, 129, MOST])
def test_every_batch_size(threads):
    net = small(threads)
    trainer, checked = fb.Trainer(net, fb.MSE(), fb.Adam()), set()
    for batch in range(1, MOST + 1):
        plan = fb.step_plan(trainer, np.zeros((batch, 5)), np.zeros((batch, 3)))
        plan.check()
        checked.add(plan.program.plan.parts)
    assert max(checked) == threads


def test_every_thread_count():
    for threads in range(2, MOST + 1):
        plan = plan_of(small(threads), threads - 1)
        plan.check()
        assert plan.program.plan.parts == threads


def test_random_graphs(graph_seed):
    rng = np.random.default_rng(graph_seed)
    threads = int(rng.integers(2, MOST + 1))
    net = RandomGraph.of(graph_seed).network(threads=threads)
    for batch in (threads - 1, int(rng.integers(1, MOST + 1))):
        plan = plan_of(net, batch)
        plan.check()
        assert plan.program.plan.parts <= threads


def test_it_catches_a_sum_over_parts_that_had_no_samples(monkeypatch):
    """With 16 parts and 15 samples, the last part writes no share."""
    monkeypatch.setattr(Block, "parts", property(lambda block: len(block.loop.parts)))
    plan_of(small(threads=16), 16).check()
    with pytest.raises(BadPlan, match=r"reads unwritten memory, in phase \d+, part \d+ of 16, with a batch of 15"):
        plan_of(small(threads=16), 15).check()


def test_it_catches_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(scheduler.Touch, "needs_barrier", lambda *_: False)
    with pytest.raises(BadPlan, match=r"races with another part|reads unwritten memory"):
        plan_of(small(threads=4), 16).check()


def test_it_catches_two_parts_in_one_scratch(monkeypatch):
    monkeypatch.setattr(layout, "PART", 0)
    with pytest.raises(BadPlan, match="races with another part"):
        plan_of(small(threads=4), 64).check()


def test_it_catches_a_buffer_that_is_reused_too_soon(monkeypatch):
    place = layout._first_fit
    monkeypatch.setattr(
        layout, "_first_fit", lambda requests: place({b: (size, [life[0]] * 2) for b, (size, life) in requests.items()})
    )
    with pytest.raises(BadPlan, match="reads unwritten memory"):
        plan_of(small(threads=1), 64).check()


def test_a_plan_prints_its_phases_loops_and_calls():
    text = str(plan_of(small(threads=2), 40))
    assert "loop over 40 samples" in text
    assert text.index("phase 1") < text.index("0 (Dense), forward") < text.index("phase 2") < text.index("adam")
