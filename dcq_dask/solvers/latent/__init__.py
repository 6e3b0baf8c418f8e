"""Solvers for the latent-variable problem, whose precision is a sparse matrix minus a low-rank one."""
