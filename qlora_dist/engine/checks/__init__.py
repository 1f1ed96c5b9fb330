"""The start-up checks of the kernels and of the loaded model."""
