"""Domain decomposition (`refine="divided"`): rounds of independent tasks, none of which holds a p x p array.

The `completion` module defines the terms.

1. A round cuts the graph of Θ with a vertex separator Γ into about √p / 8 domains. W is fixed on Γ x Γ, and
   each domain is swept in an independent task.
2. The next round's separator avoids the previous ones, and frees first the variables that have been fixed the
   longest.
3. Every few rounds, `kkt_scan` checks the constraints between domains. No later separator splits a pair that
   violates its constraint.
4. The certificate clips W to the dual box in float64, computes log det W from Γ and the domains, and scans
   once more. Without a violation, f(Θ) - log det W - p is the exact duality gap.

Every worker holds W on Γ x Γ, which grows as p^1.5 regardless of the number of workers. Long edges enlarge Γ,
and the solve then takes 5 to 20 times as long as a single task. The projected Γ comes from each variable's
strongest links, and the optimum can need one that is twice as large. If it exceeds the memory, the job is
refused within two rounds, or later ends with the status "memory_limit".
"""
