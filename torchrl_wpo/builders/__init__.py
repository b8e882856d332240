"""The only reader of the config: its schema, and tables from a name to a builder."""
