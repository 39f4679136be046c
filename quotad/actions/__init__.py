"""The fixed registry of what a proposal can ask for."""
