"""The commands. Modules here import lazily, so that each command pays only for what it uses."""
