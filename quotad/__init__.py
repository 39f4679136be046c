"""Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes."""

__version__ = "0.2.0"
