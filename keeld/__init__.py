"""keeld keeps LLM-agent sessions running through crashes, restarts and deploys."""

__version__ = "0.1.0"
