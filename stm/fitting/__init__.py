"""Maximum-likelihood fitting of densities to rows. It knows nothing of images."""
