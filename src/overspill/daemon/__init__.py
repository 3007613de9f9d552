"""This package is `overspill daemon`: one machine's pools, and the socket that tenants join at."""
