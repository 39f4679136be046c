"""The enforcer: the loop that joins policy, core, kernel and store."""
