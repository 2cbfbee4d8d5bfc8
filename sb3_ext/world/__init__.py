"""The learned model of a task: its data, its networks, one step of training and one step of imagination."""
