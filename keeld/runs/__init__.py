"""The executor: which runs this node takes, and how it holds and gives up their leases."""
