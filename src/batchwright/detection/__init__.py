"""Which columns of a table mean what, and which task they call for."""
