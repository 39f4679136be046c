"""Finding a sandbox that something else started."""
