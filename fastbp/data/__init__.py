"""Users' arrays, tables and dicts of them, checked."""
