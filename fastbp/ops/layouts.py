"""The two layouts of users' images and filters. Graphs work with channels last."""

from typing import Any, NamedTuple

import numpy as np

from fastbp.graph.values import Shape


class Layout(NamedTuple):
    """Shapes that its methods take are those of the graph, unless they say `users`."""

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

    def from_users(self, images: Any) -> Any:
        return np.moveaxis(images, 1, -1) if self.channels_first else images

    def to_users(self, images: Any) -> Any:
        return np.moveaxis(images, -1, 1) if self.channels_first else images

    def filters_from_users(self, w: Any) -> Any:
        return np.moveaxis(w, (0, 1), (-1, -2)) if self.channels_first else w
