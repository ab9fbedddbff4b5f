"""Every option, declared once for Python, YAML and the command line."""
