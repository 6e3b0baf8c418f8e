"""Fault injection: kill a worker, the client or the scheduler during a fit, and check the recovery."""
