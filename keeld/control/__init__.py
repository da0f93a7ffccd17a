"""The control plane: who may change a running node, and how its configuration changes."""
