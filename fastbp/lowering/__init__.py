"""From the nodes of a graph to kernel calls: the choice of algorithm, blocks and split."""
