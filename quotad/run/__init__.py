"""`quotad run`: start a command in a sandbox of its own and stay with it."""
