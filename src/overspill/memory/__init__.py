"""This package holds address spaces, budgets and the pipeline. Only it calls the C core."""
