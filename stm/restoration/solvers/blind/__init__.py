"""Estimation of an unknown blur kernel.

- `estimation`: the entry points.
- `crops`, `pyramid`: the informative parts of an image, and those parts at each scale.
- `posterior`, `evidence`: the sharp scene under a kernel, and the marginal likelihood that compares kernels.
- `alternation`, `kernel_steps`, `streaks`: the search for a free-form kernel, its steps, and its starts.
- `verification`, `shapes`, `defocus`: the comparison of that kernel with defocus and with no blur.
- `patch_refinement`: its last correction, by the patch prior.
"""
