"""The proximal Newton solver QUIC, for problems on which sweeps have no feasible start or stall.

Each step frees the nonzero entries of Θ and each row's worst violators, minimizes the quadratic model by
coordinate descent and conjugate gradients, and ends with an Armijo line search. A positive definite Θ with
tr(SΘ) + Σ Λ|Θ| <= 0 proves that the problem has no minimum.
"""
