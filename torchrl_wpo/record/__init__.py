"""What a run leaves behind: its folder, checkpoints, metrics, curves and exports."""
