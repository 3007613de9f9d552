"""This package explains machines and runs: doctor, traces, the planner and the simulator."""
