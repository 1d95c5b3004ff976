"""Metrics, confidence intervals, audits, comparisons and the report of a trained run."""
