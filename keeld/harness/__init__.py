"""What surrounds the turn loop: decisions, sub-agents, triggers, plugins and hooks."""
