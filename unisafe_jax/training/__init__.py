"""Trains heads on stored embeddings. `pipeline.py` shows the stages in order."""
