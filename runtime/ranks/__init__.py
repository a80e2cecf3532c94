"""The processes of a job, and how they talk without hanging."""
