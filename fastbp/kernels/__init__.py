"""The kernels. Each is a serial loop over a range of rows, on raw pointers, and checks nothing."""
