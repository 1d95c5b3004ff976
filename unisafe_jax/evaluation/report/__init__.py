"""The report: one HTML page, and each of its tables and figures as separate files."""
