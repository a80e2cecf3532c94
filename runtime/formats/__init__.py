"""Arrays in files: the formats, and how ranks write one file together."""
