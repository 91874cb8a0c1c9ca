"""The ops. They are coarse, so that each has tuned kernels, and each states its shapes once."""
