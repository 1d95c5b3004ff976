"""Reads posts from users' tables and image directories, and normalizes labels and captions."""
