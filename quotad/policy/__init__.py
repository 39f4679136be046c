"""The policy file: its schema, its units, and what it says about a destination."""
