"""Starting a server: on a private Ray, or on a cluster that already runs."""
