"""Random programs, as the language defines them and as their host IR runs."""
