"""A table's columns: what is known of them, and finding them by name. pandas loads only for a table."""
