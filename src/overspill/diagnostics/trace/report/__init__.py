"""This package turns a trace into one HTML page that says what paging cost and what to do."""
