"""Reading, checking and recording demonstrations."""

from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import load_demonstrations
from sb3_ext.demonstrations.recording import record_demonstrations

__all__ = ["Demonstrations", "load_demonstrations", "record_demonstrations"]
