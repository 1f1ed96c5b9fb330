"""How a model is spread over ranks. The rest of the package sees whole tensors under plain names."""
