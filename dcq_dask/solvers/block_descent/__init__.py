"""Block coordinate descent on the dual: the default solver, which solver="sweep" selects.

For each variable j, a sweep solves the lasso min ½ βᵀWβ - βᵀs_j + Σ Λ_aj |β_a|, and moves row and column j of
W by ω (Wβ - W_j). The initial W is a blend of S with the identity, or with the inverse of a warm start.

These accelerations were measured on real fields and gene sets, and rejected:

- A Newton correction on the span of W's cluster sums. It saves up to 45% of the sweeps on smooth fields, but
  only with one cluster per 32 variables. A correction then costs several sweeps, and diverges unless its
  damping is tuned to the data.
- Anderson acceleration. It saves at most 10% of the sweeps with a uniform penalty, does no better than
  `extrapolation` with a weighted one, and needs several copies of W.
- Momentum after every 4 or 8 sweeps. With over-relaxation, it diverges or stalls on some weighted fields.
- Lowering `min_weight` gradually. The slow modes appear only at the final weights.
- A last sweep with a low ω before the certificate. It saves at most three sweeps, and none in a weighted fit.
"""
