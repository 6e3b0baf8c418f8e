"""The joint graphical lasso: several groups of samples, whose precision matrices a penalty couples."""
