"""The built-in heads. The registry collects the `VARIANTS` dictionary of every module here."""
