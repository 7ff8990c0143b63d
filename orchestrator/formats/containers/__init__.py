"""The file types under both our format and the others."""
