"""Managing the cache by URL, and finding good settings from a trace of a job."""
