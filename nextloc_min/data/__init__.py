"""Reading, splitting and simulating location traces."""
