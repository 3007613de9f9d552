"""`overspill daemon --kubernetes`: the daemon as a device plugin. See docs/kubernetes.md."""
