"""Training of restorers on image error: objectives, gate initialisation and optimizers."""
