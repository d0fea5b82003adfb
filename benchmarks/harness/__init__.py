"""Runs, checks and reports cases. Knows no particular workload."""
