"""Looking inside: gradients, plans, time and the machine."""
