"""From a list of layers, a function or a file to a graph."""
