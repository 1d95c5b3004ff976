"""Image decoding, OCR, the frozen PyTorch encoders and export. This package never imports JAX."""
