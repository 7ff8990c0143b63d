"""What PEFT says about a model: its adapters' files, their merge, and their loading."""
