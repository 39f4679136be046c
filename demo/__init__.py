"""Runaway programs against the real daemon. `make demo` runs this in the test VM."""
