"""One page that explains a trace."""
