"""Where an epoch was cut short, and how to tell that a later `fit` is the same job."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.data.rows import BLOCK_ELEMENTS, Rows
from fastbp.network import Network, files
from fastbp.support.checks import real_number, whole_number
from fastbp.training.datasets import Examples
from fastbp.training.metrics import Sums

PIECES = 64  # that stand for an array which is too large to read whole while Ctrl-C waits


class Bookmark(NamedTuple):
    job: int  # see `job_checksum`
    sums: tuple[Sums, ...]  # of the rows that are done, for each head
    outputs: list[np.ndarray]  # of those rows, if a metric will need them

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        description = {"job": self.job, "heads": [{**sums._asdict(), "measured": _listed(sums)} for sums in self.sums]}
        return description, {f"bookmark/{number}": output for number, output in enumerate(self.outputs)}

    @staticmethod
    def from_record(record: files.Record, heads: int, outputs: int) -> Bookmark:
        saved = record.section("bookmark", job=int, heads=list | None)
        sums = tuple(map(_sums, saved.get("heads") or [saved]))  # format 1 had one head
        kept = record.group("bookmark")
        arrays = [kept[key] for key in sorted(kept, key=lambda key: (len(key), key))]
        if (
            len(sums) != heads
            or len(arrays) not in (0, outputs)
            or not all(a.ndim and len(a) <= sums[0].rows for a in arrays)
        ):
            raise ValueError("its bookmark is damaged")
        return Bookmark(saved["job"], sums, arrays)


def _listed(sums: Sums) -> dict[str, Any]:
    return {name: array.tolist() for name, array in sums.measured.items()}


def _sums(saved: Any) -> Sums:
    if not isinstance(saved, dict):
        raise ValueError("its bookmark is damaged")
    rows = whole_number(saved.get("rows"), "the bookmark's rows", most=2**62)
    loss, weight, hits, tries = (real_number(saved.get(name), f"the bookmark's {name}") for name in Sums._fields[1:-1])
    measured = saved.get("measured", {})  # the first files have none
    if not isinstance(measured, dict):
        raise ValueError("its bookmark is damaged")
    arrays = {name: as_numbers(array, "its bookmark") for name, array in measured.items()}
    return Sums(rows, loss, weight, hits, tries, arrays)


def job_checksum(net: Network, examples: Examples, batch_size: int) -> int:
    """Changes with the weights, the examples, their order and the batch size."""
    return zlib.crc32(repr((net.engine.arrays.checksum(), fingerprint(examples), batch_size)).encode())


def fingerprint(examples: Examples) -> list[list[int]]:
    order = None if examples.order is None else Rows(examples.order, "order")
    return [_sampled(rows) for rows in (*examples.arrays, *examples.weights, order) if rows]


def _sampled(rows: Rows) -> list[int]:
    """Its length, and checksums of up to a block of it, in pieces from end to end."""
    if len(rows) * rows.row_size <= BLOCK_ELEMENTS:
        return [len(rows), rows.checksum(slice(None))]
    length = max(1, BLOCK_ELEMENTS // PIECES // rows.row_size)
    starts = np.unique(np.linspace(0, len(rows) - length, PIECES, dtype=int)).tolist()
    return [len(rows), *(rows.checksum(slice(start, start + length)) for start in starts)]
