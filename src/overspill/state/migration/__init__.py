"""This package moves a running job's state to another process, by pre-copy live migration."""
