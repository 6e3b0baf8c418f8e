"""Model selection: fit a path of alphas, score the fits, and select the penalties."""
