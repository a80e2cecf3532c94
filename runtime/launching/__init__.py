"""Running a bound call."""
