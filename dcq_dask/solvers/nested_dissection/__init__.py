"""Nested dissection (`refine="divided"` with a short `max_distance`): block descent on Θ, patch by patch.

The `dissection` module defines the tree of patches. Each sweep uses different cuts.

1. From the leaves to the root, the parallel tasks "factor-domain" eliminate each domain's own variables.
2. From the root to the leaves, the tasks "cross-separator" and "solve-domain" visit the patches in turn. Each
   patch receives the current Schur complement of all other variables, so it sees the exact W. Proximal Newton
   steps then lower the objective over its entries of Θ. Every iterate is positive definite.
3. The certificate is one more pass, without steps. Its dual point is Θ⁻¹ + R, where the sparse R moves it
   into the dual box and onto the bounds of Θ's edges, so ν² = tr((ΘR)²).

Every worker and the driver hold the list of candidate pairs. On a cluster, the driver's memory is not
projected. A sweep that `time_limit` interrupts is discarded, and a job resumes from its last complete sweep.
"""
