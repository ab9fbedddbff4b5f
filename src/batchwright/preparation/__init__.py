"""Run a task over a data source and keep the examples in Arrow."""
