"""The plan of a training step, to read and to check."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastbp.runtime.loops import Loop, PythonCall
from fastbp.runtime.program import Program
from fastbp.training.datasets import Examples
from fastbp.training.steps import Steps
from fastbp.training.trainer import Trainer


@dataclass(frozen=True, repr=False)
class StepPlan:
    """Print it to see each phase, its loops and their kernel calls. A barrier follows every phase."""

    program: Program
    batch: int

    def check(self) -> None:
        """Proves, without running it, that no call reads unwritten memory and no two parts race."""
        from fastbp.tools.plan_check import check  # it compiles, and few programs need it

        check(self.program, self.batch)

    def __repr__(self) -> str:
        least, most, parts, _ = self.program.plan.sizing
        lines = [f"batches of {least} to {most}, {parts} part(s), a workspace of {self.program.workspace_size:,} bytes"]
        for section, phases in self.program.sections.items():
            for number, phase in enumerate(phases, 1):
                lines.append(f"phase {number}" if section == "main" else f"phase {number} of {section}")
                if isinstance(phase, PythonCall):
                    lines.append(f"  Python, for {phase.label.layer or 'the schedule'}")
                else:
                    lines += [line for loop in phase for line in self._lines(loop)]
        return "\n".join(lines)

    def _lines(self, loop: Loop) -> Iterator[str]:
        items = f"{self.program.plan.at_batch(loop.items, self.batch)} {'samples' if loop.is_over_samples else 'items'}"
        yield f"  loop over {items}, {loop.chunk} at a time, on parts {loop.parts[0]} to {loop.parts[-1]}"
        calls = [f"{'+'.join(call.bodies):28} {', '.join(filter(None, call.label))}" for call in loop.calls]
        for text in dict.fromkeys(calls):
            yield f"    {text}" + (f" (× {calls.count(text)})" if calls.count(text) > 1 else "")


def step_plan(trainer: Trainer, x: Any, y: Any = None) -> StepPlan:
    """What `trainer.step(x, y)` would run. It runs nothing, and compiles nothing."""
    steps = Steps(trainer.net, trainer.training_steps.objective, trainer.optimizer)
    examples = Examples.checked(steps.net, steps.objective, x, y)
    with trainer.net.engine.lock:
        step, _ = steps.prepared(examples, examples.size, steps=0)
    return StepPlan(step.program, examples.size)
