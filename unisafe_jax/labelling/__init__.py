"""Active sampling of posts to label, the search for label issues, and the labelling page."""
