"""Other tools' checkpoints, one file for each tool."""
