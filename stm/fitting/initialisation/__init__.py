"""A mixture's initial parameters, variance floor and shrinkage."""
