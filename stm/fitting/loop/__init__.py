"""The loop around a fitting algorithm: stopping, checkpoints and callbacks."""
