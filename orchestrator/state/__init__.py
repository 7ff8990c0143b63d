"""What is saved: modules, optimizers, RNG, and the codec for the rest."""
