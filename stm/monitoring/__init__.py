"""Run records and TensorBoard logging. `board` is slow to import, so it is imported on first use."""
