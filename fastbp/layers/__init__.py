"""Layers: settings, shapes, and the kernel calls of forward and backward. They hold no weights; a network does."""
