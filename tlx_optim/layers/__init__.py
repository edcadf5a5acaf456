"""What a model's layers are, and how each framework lays out their tensors."""
