"""The stages of a fit, shared by every interface.

    input -> standardized samples -> covariance tiles -> thresholded graph -> plan
          -> block solves, level by level -> Θ̄ in Zarr -> refinement -> certificate -> result in Zarr

Θ̄ is the block-diagonal precision matrix that is assembled from the solutions of the top-level blocks.
"""
