"""Losses, optimizers, schedules, and the trainer that joins them to a network."""
