"""One function for each command. Importing them imports neither JAX nor PyTorch."""
