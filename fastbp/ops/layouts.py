"""The two layouts of users' images and filters. Kernels work with channels last."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fastbp.ops.arrays import Shape
from fastbp.passes.transposing import filters_first, filters_last, transpose_samples
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


@dataclass(frozen=True)
class Layout:
    """Shapes that its methods take are those of the kernels, unless they say `users`."""

    channels_first: bool

    def sample_shape(self, users_shape: Shape, name: str) -> Shape:
        if len(users_shape) != 4 or 0 in users_shape[1:]:
            axes = "(N, C, H, W)" if self.channels_first else "(N, H, W, C)"
            raise ValueError(f"expected {name} of shape {axes}, with no axis but N empty, got {users_shape}")
        return (*users_shape[2:], users_shape[1]) if self.channels_first else users_shape[1:]

    def filter_shape(self, users_shape: Shape) -> Shape:
        if len(users_shape) != 4 or 0 in users_shape:
            axes = "(out, in / groups, kh, kw)" if self.channels_first else "(kh, kw, in / groups, out)"
            raise ValueError(f"expected w of shape {axes}, got {users_shape}")
        return (*users_shape[2:], users_shape[1], users_shape[0]) if self.channels_first else users_shape

    def users_shape(self, batch: int, sample: Shape) -> Shape:
        return (batch, sample[-1], *sample[:-1]) if self.channels_first else (batch, *sample)

    def read(self, plan: Plan, images: Reference, sample: Shape) -> Tensor:
        tensor = Tensor(images, sample)
        return transpose_samples(plan, tensor, sample[-1]) if self.channels_first else tensor

    def write(self, plan: Plan, images: Reference, sample: Shape, compute: Callable[[Reference], object]) -> None:
        """`compute(out)` adds the calls that write channels-last images to `out`."""
        is_moved = self.channels_first and 1 < sample[-1] < math.prod(sample)
        tensor = plan.tensor(sample) if is_moved else Tensor(images, sample)
        compute(tensor.data)
        if is_moved:
            transpose_samples(plan, tensor, tensor.pixels, images)

    def read_filters(self, plan: Plan, w: Reference, shape: Shape) -> Reference:
        return filters_last(plan, w, shape) if self.channels_first else w

    def write_filters(self, plan: Plan, w: Reference, shape: Shape, compute: Callable[[Reference], object]) -> None:
        """As `write`."""
        filters = plan.buffer(math.prod(shape)) if self.channels_first else w
        compute(filters)
        if self.channels_first:
            filters_first(plan, filters, shape, w)
