"""The web pages of a ledger, and the HTML grading report."""
