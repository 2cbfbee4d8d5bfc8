"""The learned model of the environment. It knows nothing of the agent."""
