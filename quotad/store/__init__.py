"""Sessions and the audit trail, in SQLite."""
