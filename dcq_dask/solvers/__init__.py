"""Solvers for a `Problem`, and the iteration loop that they share. This package uses no Dask and no I/O.

Docstrings use the notation of docs/method.md:

    Symbol  Meaning                                                   Identifier
    S       the covariance, scaled to a unit diagonal                 `covariance`
    Λ       the penalty weights                                       `weights`
    Θ       the precision matrix, which is the primal variable        `precision`, `theta`
    W       the dual variable, equal to Θ⁻¹ at the optimum            `dual`
    β       the lasso coefficients of one variable on the others      `beta`
    w       Wβ, the row of W that those coefficients imply            `fitted`
    ω       the over-relaxation factor                                `omega`
    ν       the norm of ΘW - I, with ν² = tr((ΘW - I)²)               `nu`
    p       the number of variables                                   `size`
    j, a    the variable whose row is updated, and another variable   `j`, `a`

The dual box is the feasible set of W, |W_ja - S_ja| <= Λ_ja. A violator is an entry outside it.
A strip is `STRIP` consecutive columns, and a tile is a square of side `TILE` (see `linalg.simd`).
"""
