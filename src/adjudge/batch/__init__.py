"""The table runner for the command line, `decide` and Ray, and the readers of label columns."""
