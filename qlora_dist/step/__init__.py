"""An update's loss and gradients, for training and evaluation alike."""
