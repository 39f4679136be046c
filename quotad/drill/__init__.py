"""Firing each guard at a canary on the live daemon."""
