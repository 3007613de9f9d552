"""`overspill daemon`: the pools of one machine, and the socket at which tenants join them."""
