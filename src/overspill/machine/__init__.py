"""This package reads facts about the machine and its GPUs, and selects the GPUs to use."""
