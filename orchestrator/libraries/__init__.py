"""What transformers, PEFT and other libraries say about a model."""
