"""This package makes the daemon a Kubernetes device plugin, as docs/kubernetes.md describes."""
