"""Terminal and HTML views of plain results."""
