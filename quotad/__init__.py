"""Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes."""
