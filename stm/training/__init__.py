"""Training of image models: sizing, fitting to patches, tuning and previews."""
