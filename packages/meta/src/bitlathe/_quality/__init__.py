"""Getting the most from each bit: the search, calibration, budgets, and measuring the result."""
