"""Users' objects."""
