"""The check that all ranks train on the same data, without which each would train on the others' test rows."""

from weakref import WeakKeyDictionary

from fastbp.data.rows import Rows, Stretch
from fastbp.mpi.team import Team
from fastbp.training.datasets import Examples

DATA_DIFFER = (
    "the data differ between rank 0 and rank {rank}: {what}. Every rank must pass the same rows in the same "
    "batches, and takes its own share of them: seed each split, shuffle and augmentation, or broadcast the data"
)


class DataComparison:
    """Compares the checksums of whole batches until all rows have had their turn, and then of one row a batch."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._rows_compared: WeakKeyDictionary[Rows, int] = WeakKeyDictionary()  # by the input that they belong to

    def check(self, examples: Examples, start: int, batch: int) -> None:
        compared = self._rows_compared.get(examples.arrays[0], 0)
        rows = Stretch(start, batch if compared < examples.size else 1, examples.order).rows
        facts = {
            "the number of rows": examples.size,
            "the batch size": batch,
            **{array.name: array.checksum(rows) for array in examples.arrays},
            "sample_weight": [weights.checksum(rows) for weights in examples.weights],
        }
        leaders, *others = self._team.meet("comparing its batch", facts)
        for rank, theirs in enumerate(others, start=1):
            if different := [name for name in leaders if theirs.get(name) != leaders[name]]:
                raise ValueError(DATA_DIFFER.format(rank=rank, what=", ".join(different)))
        self._rows_compared[examples.arrays[0]] = compared + batch
