"""fastbp side by side with PyTorch, JAX and scikit-learn. See docs/performance.md."""
