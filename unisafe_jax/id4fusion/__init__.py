"""ID4Fusion: an ensemble of text and image classifiers, fine-tuned in PyTorch, with late fusion.

A member is one classifier of the ensemble. `pipeline.py` shows fine-tuning from top to bottom.
"""
