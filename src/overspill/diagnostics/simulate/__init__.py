"""This package replays traces through the policies, on machines that need not be at hand."""
