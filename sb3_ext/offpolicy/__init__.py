"""The engine of the off-policy algorithms: replay batches, stacked networks and updates that can be compiled."""
