"""The plan's estimate against a trace of the real step at full size, on an emulated GPU with fake tensors."""
