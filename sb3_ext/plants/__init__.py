"""Operating a real process with a learned model: logs, identification, drift, limits, the user's loop and forecasts."""
