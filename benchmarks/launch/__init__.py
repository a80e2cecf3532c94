"""What a launch costs beside its work: repeated, for the first time, and the import."""
