"""The restoration methods, and the algorithms that invert an operator.

- `epll`: the methods "epll" and "map", which select a solver and a denoiser for each image.
- `hqs`: half-quadratic splitting under Gaussian noise, and the schedules.
- `poisson`: the same splitting with a Richardson-Lucy data step.
- `upscaling`: the methods "joint", "joint-printed" and "auto".
- `joint_regression`: super-resolution by a joint mixture's conditional mean.
"""
