"""What a step costs in FLOPs: traced in a few observed steps, and predicted for the rest."""
