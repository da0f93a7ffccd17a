"""Tools: what one is, where they come from, and how a reply's calls are carried out."""
