"""Running unmodified programs on paged memory: the launcher, and what it injects."""
