"""Sessions, budgets and the breaker. No I/O and no clock: time is passed in."""
