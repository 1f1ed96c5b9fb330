"""From a command line, config files and the launcher's variables to settings."""
