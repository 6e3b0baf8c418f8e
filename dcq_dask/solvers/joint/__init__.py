"""Block coordinate descent for the joint problem, which updates one variable in all groups at once."""
