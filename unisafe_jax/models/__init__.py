"""Flax heads over frozen embeddings, with their layers, losses and modality dropout.

Shapes: B posts in a batch, Di and Dt embedding widths of the image and the text, and K classes.
`present` (B, 2) says whether each post has (an image, a text). A row with neither is padding.
"""
