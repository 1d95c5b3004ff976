"""Studies of model quality on a labelled store. Each module documents its command."""
