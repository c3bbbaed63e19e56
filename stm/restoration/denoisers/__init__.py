"""Denoisers built on a patch prior.

- `adapter`: converts an image's units and channels to a prior's. `volumes` applies a 2-D prior to a volume.
- `gated`: for a prior with a gate network, such as the bundled ones.
- `ungated`, `ungated_stage`, `eigenbases`: for a mixture prior without a gate.
- `published`: the published EPLL algorithm, also used for priors that are not mixtures.
- `non_local`, `patch_matching`: the refinement that `quality="best"` adds.
"""
