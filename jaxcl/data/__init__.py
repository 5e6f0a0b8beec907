"""From files to arrays, and from arrays to tables of row numbers."""
