"""Simulated noise and degradations, in batches on the training device."""
