"""Linear algebra, component families, patch grids, size limits and collectives: the lowest layer."""
