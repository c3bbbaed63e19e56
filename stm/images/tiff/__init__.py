"""TIFF through tifffile: `decoding` and `encoding` for pixels, and one module per metadata dialect."""
