"""Cluster samples by the trace norm. The rows X of a cluster have a density proportional to exp(-λ‖X‖_*).

Up to a term that is the same for every partition, a cluster of n rows in d dimensions then costs
λ‖X‖_* + log Z(n, d), where Z is the partition function. In the code, λ is `strength`, and `log_z[n]` is
log Z(n, d).
"""
