"""This package saves a job's state to disk (checkpoint/) or sends it elsewhere (migration/)."""
