"""Starting a cluster, finding one, and the `Cluster` that a program holds."""
