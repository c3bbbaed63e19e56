"""Mixtures: the nn.Modules, the immutable value that they build, and their distributions."""
