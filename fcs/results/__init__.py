"""`Mids`: multiply imputed data, its completed tables, and ways to combine and continue it."""
