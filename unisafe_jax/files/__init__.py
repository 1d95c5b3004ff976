"""Output files and directories: locks, manifests, checksums, and atomic, resumable writes."""
