"""Clustering by antecedent selection: each item links to one earlier item, or starts a new cluster.

Item j selects the earlier item i with a probability proportional to exp(wᵀf(i, j)), or no item with weight 1.
The model "sum" fits w to the probability of selecting any earlier item of the correct cluster, and "max" to
that of the best one. The baseline is an independent pairwise model, followed by greedy correlation
clustering. The hybrid uses the baseline for proper nouns, and "sum" for other mentions.

The model is from Jason Rennie's research diary of 2006.
"""
