"""Sessions that another program carries out, over the Agent Client Protocol."""
