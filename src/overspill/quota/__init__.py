"""This package is a tenant's side of `overspill daemon`: the protocol, the agent and the lease."""
