"""The HTTP service: its routes, protocols, limits and page."""
