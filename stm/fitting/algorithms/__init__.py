"""The algorithms that fit mixtures: variants of EM, and gradient steps."""
